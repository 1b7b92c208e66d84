"""Small pieces of graph. Each node costs the first batch half a millisecond, so they are lean."""

from collections.abc import Callable
from typing import Any, TypeVar

import tensorflow as tf

F = TypeVar("F", bound=Callable)


def plain(function: F) -> F:
    """Skips AutoGraph, whose source rewriting would double the wait for the first batch."""
    return tf.autograph.experimental.do_not_convert(function)


def take(values: Any, places: Any) -> tf.Tensor:
    """`tf.gather` on the first axis."""
    return tf.raw_ops.Gather(params=values, indices=places)


def order_of(keys: tf.Tensor) -> tf.Tensor:
    """A stable `tf.argsort`."""
    return tf.math.top_k(-keys, tf.size(keys)).indices


def starts_of(counts: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(counts, exclusive=True)


def numbers_below(end: Any) -> tf.Tensor:
    return tf.range(tf.cast(end, tf.int64))
