"""A stream as the devices get it, with the shape of every step known in advance."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import tensorflow as tf

from tfpipe.loader.batching import Shape
from tfpipe.loader.graphs import plain
from tfpipe.loader.stream import CELL, Stream
from tfpipe.loader.windows import Host

_STEPS_AHEAD = 4


class Feed:
    """A batch holds `inputs` and `labels` by key, and `row_id`, `cell` and `sample_weight`."""

    def __init__(
        self,
        stream: Stream,
        inputs: Sequence[str],
        labels: Sequence[str],
        replicas: int,
    ) -> None:
        self.plan, self._stream = stream.plan, stream
        self._inputs, self._labels = inputs, labels
        self.shapes = [Shape(rows // replicas, width) for rows, width in self.plan.shapes]
        """Of one replica's batch."""
        self._windows: Iterator[np.ndarray] | None = None
        self._planned: list[np.ndarray] = []

    def dataset(self, host: Host, start_step: int) -> tf.data.Dataset:
        """Endless, which spares a back end its handling of a last batch and its dynamic shapes."""

        @plain
        def arrange(batch: dict) -> dict:
            return {
                "inputs": {name: batch[name] for name in self._inputs},
                "labels": {name: batch[name] for name in self._labels},
                "row_id": tf.cast(batch["row_id"], tf.int32),
                "cell": tf.cast(batch[CELL], tf.int32),
                "sample_weight": batch["sample_weight"],
            }

        batches = replace(self._stream, gives_cells=True).batches(host, None, start_step, pad=True)
        return batches.map(arrange).prefetch(_STEPS_AHEAD * host.replicas)

    def arrays(self, host: int, hosts: int, start_step: int) -> Iterator[dict]:
        """In NumPy, with the batches of a host's replicas joined."""
        return self.dataset(Host(host, hosts), start_step).as_numpy_iterator()

    def steps_in(self, epoch: int) -> int:
        return self.plan.steps_per_epoch or len(self._buckets(epoch))

    def buckets(self, start_step: int) -> Iterator[int]:
        """Each step's place in `shapes`."""
        planned = itertools.chain.from_iterable(map(self._buckets, itertools.count()))
        return map(int, itertools.islice(planned, start_step, None))

    def _buckets(self, epoch: int) -> np.ndarray:
        self._windows = self._windows or self.plan.buckets_by_window()
        while len(self._planned) <= epoch:
            windows = itertools.islice(self._windows, self.plan.windows_per_epoch)
            self._planned.append(np.concatenate(list(windows)))
        return self._planned[epoch]
