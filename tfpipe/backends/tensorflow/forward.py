"""Run a function over an epoch's batches, on all replicas, ahead of whoever reads the results."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.backends.feed import Feed
from tfpipe.backends.tensorflow.distributing import distribute, make_static
from tfpipe.backends.tensorflow.kernels import forgetting_gradients
from tfpipe.loader.batching import Shape

_STEPS_AHEAD = 8
# One batch leaves cores idle between its matrix products. Two give a quarter more rows a second.
_CPU_BATCHES_AT_ONCE = 2


def _run_ahead(items: Iterator, count: int) -> Iterator:
    pending = deque(itertools.islice(items, count))
    while pending:
        pending.extend(itertools.islice(items, 1))
        yield pending.popleft()


class Forward:
    def __init__(
        self, strategy: tf.distribute.Strategy, function: Callable, feed: Feed, on_one_cpu: bool
    ) -> None:
        self._strategy, self._feed, self._on_one_cpu = strategy, feed, on_one_cpu
        self._function = forgetting_gradients()(function)
        self.traced_step = tf.function(self._step, autograph=False)
        self._traced_alone = tf.function(self._function, autograph=False)
        self._rested: Any = None
        """The stream, if it stands at the start of a pass. Opening one takes over half a second."""

    def __call__(self) -> Iterator:
        batches, self._rested = self._rested or distribute(self._feed, self._strategy, 0), None
        for results in (self._from_threads if self._on_one_cpu else self._from_replicas)(batches):
            yield tf.nest.map_structure(np.asarray, results)
        self._rested = batches

    def _from_replicas(self, batches: Any) -> Iterator:
        shapes = itertools.islice(self._feed.shapes(0), self._feed.steps_in(0))
        # Results are fetched some steps late, so that the devices never wait for the host.
        return _run_ahead((self.traced_step(batches, shape) for shape in shapes), _STEPS_AHEAD)

    def _from_threads(self, batches: Any) -> Iterator:
        forward = self._traced_alone.get_concrete_function(batches.element_spec)

        def one_epoch() -> Iterator:
            seen = 0
            while seen < self._feed.plan.mix.rows:
                yield (batch := next(batches))
                seen += int(np.count_nonzero(batch["sample_weight"]))

        with ThreadPoolExecutor(_CPU_BATCHES_AT_ONCE) as pool:
            results = (pool.submit(forward, batch) for batch in one_epoch())
            for result in _run_ahead(results, _STEPS_AHEAD):
                yield result.result()

    def _step(self, batches: Iterator, shape: Shape | None) -> Any:
        strategy = self._strategy
        outputs = strategy.run(self._function, (make_static(next(batches), shape, strategy),))
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            # One at a time: gathered together, tensors must share a dtype.
            return tf.nest.map_structure(lambda each: strategy.gather(each, axis=0), outputs)
        replicas = strategy.experimental_local_results(outputs)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *replicas)
