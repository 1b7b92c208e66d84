"""A feed's batches on the replicas, and loops over them that stay in the graph."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tfpipe.backends.feed import Feed
from tfpipe.loader.batching import Shape
from tfpipe.loader.stream import with_static_shape
from tfpipe.loader.windows import Host


def distribute(feed: Feed, strategy: tf.distribute.Strategy, start_step: int) -> Any:
    return iter(
        strategy.distribute_datasets_from_function(
            lambda context: feed.dataset(Host.of(context), start_step)
        )
    )


def next_batch(batches: Any, shape: Shape | None, strategy: tf.distribute.Strategy) -> Any:
    """A TPU pads, at a cost, whatever dimension it finds unknown.

    The shape is only declared: an op that checked it would fetch the batch back from its device.
    """
    batch = next(batches)
    if shape:
        for local in strategy.experimental_local_results(batch):
            with_static_shape(local, shape.rows, shape.width, tf.Tensor.set_shape)
    return batch


def in_turn(branches: Sequence[Callable], numbers: tf.Tensor, carried: Any) -> Any:
    """For each of `numbers`, `carried = branches[number](carried)`, without returning to Python."""

    def turn(done: tf.Tensor, carried: Any) -> tuple:
        given = [functools.partial(branch, carried) for branch in branches]
        return done + 1, tf.switch_case(numbers[done], given) if given[1:] else given[0]()

    return tf.while_loop(lambda done, _: done < tf.size(numbers), turn, (0, carried))[1]
