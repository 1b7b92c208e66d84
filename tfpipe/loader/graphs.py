"""Small pieces of graph. Each node costs the first batch half a millisecond, so they are lean."""

import functools
from collections.abc import Callable
from typing import Any, cast

import tensorflow as tf


def plain[F: Callable](function: F) -> F:
    """Skips AutoGraph, whose source rewriting would double the wait for the first batch."""
    return tf.autograph.experimental.do_not_convert(function)


def on_the_cpu[F: Callable](function: F) -> F:
    """Or a pipeline's constants would be made on a GPU, in memory that others need."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        with tf.device("CPU:0"):
            return function(*arguments, **keywords)

    return cast(F, call)


def take(values: Any, places: Any) -> tf.Tensor:
    """`tf.gather` on the first axis."""
    return tf.raw_ops.Gather(params=values, indices=places)


def order_of(keys: tf.Tensor) -> tf.Tensor:
    """A stable `tf.argsort`."""
    return tf.math.top_k(-keys, tf.size(keys)).indices


def starts_of(counts: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(counts, exclusive=True)


def count_below(ascending: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`tf.searchsorted` for vectors, in int64."""
    first = tf.constant(0)
    rows = {
        "sorted_inputs": tf.expand_dims(ascending, first),
        "values": tf.expand_dims(values, first),
    }
    return tf.squeeze(tf.raw_ops.LowerBound(**rows, out_type=tf.int64), 0)
