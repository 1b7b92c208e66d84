"""A stream, distributed over the replicas, with the shape of every step known in advance."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.loader.batching import Shape
from tfpipe.loader.graphs import plain
from tfpipe.loader.stream import Stream, with_static_shape
from tfpipe.loader.windows import Host
from tfpipe.trainer.hardware import Hardware

_STEPS_AHEAD = 4


class Feed:
    def __init__(self, stream: Stream, hardware: Hardware, prepare: Callable[[dict], dict]) -> None:
        """`prepare` turns a batch into what the devices get."""
        self.plan = stream.plan
        self._stream, self._hardware, self._prepare = stream, hardware, prepare
        self._epochs = self._plan_epochs()
        self._planned: list[np.ndarray] = []

    def iterator(self, start_step: int) -> tf.distribute.DistributedIterator:
        """Endless, which spares a strategy its handling of a last batch and its dynamic shapes."""

        def make(context: tf.distribute.InputContext) -> tf.data.Dataset:
            batches = self._stream.batches(Host.of(context), None, start_step, pad=True)
            options = tf.data.Options()
            # TensorFlow 2.19 can wait a minute for the tuner's thread when an iterator is freed.
            options.autotune.enabled = False
            prepared = batches.map(plain(lambda batch: self._prepare(batch)))
            return prepared.prefetch(_STEPS_AHEAD * Host.of(context).replicas).with_options(options)

        return iter(self._hardware.strategy.distribute_datasets_from_function(make))

    def steps_in(self, epoch: int) -> int:
        return self.plan.steps_per_epoch or len(self._buckets(epoch))

    def shapes(self, start_step: int) -> Iterator[Shape | None]:
        """One replica's shape at each step. None where one dynamic trace serves all shapes."""
        if not self._hardware.compiles:
            return itertools.repeat(None)
        replicas = self._hardware.replicas
        shapes = [Shape(rows // replicas, width) for rows, width in self.plan.shapes]
        buckets = itertools.chain.from_iterable(map(self._buckets, itertools.count()))
        return (shapes[bucket] for bucket in itertools.islice(buckets, start_step, None))

    def _buckets(self, epoch: int) -> np.ndarray:
        while len(self._planned) <= epoch:
            self._planned.append(next(self._epochs))
        return self._planned[epoch]

    def _plan_epochs(self) -> Iterator[np.ndarray]:
        windows = self.plan.buckets_by_window()
        while True:
            yield np.concatenate(list(itertools.islice(windows, self.plan.windows_per_epoch)))


def make_static(batch: Any, shape: Shape | None, strategy: tf.distribute.Strategy) -> Any:
    """Before `strategy.run`: a TPU pads, at a cost, whatever dimension it finds unknown."""
    if shape is None:
        return batch
    local = strategy.experimental_local_results(batch)
    return strategy.experimental_distribute_values_from_function(
        lambda context: with_static_shape(local[context.replica_id_in_sync_group], *shape)
    )
