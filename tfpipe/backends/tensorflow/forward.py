"""Run a function over an epoch's batches, on all replicas, ahead of whoever reads the results."""

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.backends.base import TRACING, KeptStream, run_ahead
from tfpipe.backends.feed import Feed
from tfpipe.backends.tensorflow.distributing import distribute, in_turn, next_batch
from tfpipe.backends.tensorflow.kernels import forgetting_gradients
from tfpipe.loader.batching import Shape
from tfpipe.plumbing import runtime

_STEPS_AHEAD = 8


class Forward:
    """One trace serves all shapes."""

    def __init__(self, strategy: tf.distribute.Strategy, function: Callable, feed: Feed) -> None:
        self._strategy, self._feed = strategy, feed
        self._function = forgetting_gradients()(function)
        self.traced = tf.function(self._call, autograph=False)
        self._stream = KeptStream(functools.partial(distribute, feed, strategy, 0))

    def __call__(self) -> Iterator:
        with self._stream.one_pass() as batches:
            for results in self._results(batches):
                yield tf.nest.map_structure(np.asarray, results)

    def _results(self, batches: Any) -> Iterator:
        return run_ahead(
            (self.traced(batches) for _ in range(self._feed.steps_in(0))), _STEPS_AHEAD
        )

    def _call(self, *arguments: Any) -> Any:
        return self._step(*arguments)

    def _step(self, batches: Iterator, shape: Shape | None = None) -> Any:
        strategy = self._strategy
        outputs = strategy.run(self._function, (next_batch(batches, shape, strategy),))
        if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
            # One at a time: gathered together, tensors must share a dtype.
            return tf.nest.map_structure(lambda each: strategy.gather(each, axis=0), outputs)
        replicas = strategy.experimental_local_results(outputs)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *replicas)


class ThreadedForward(Forward):
    """For one CPU."""

    def _results(self, batches: Any) -> Iterator:
        forward = self.traced.get_concrete_function(batches.element_spec)

        def one_epoch() -> Iterator:
            seen = 0
            while seen < self._feed.plan.mix.rows:
                yield (batch := next(batches))
                seen += int(np.count_nonzero(batch["sample_weight"]))

        with ThreadPoolExecutor(runtime.batches_at_once()) as pool:
            results = (pool.submit(forward, batch) for batch in one_epoch())
            for result in run_ahead(results, _STEPS_AHEAD):
                yield result.result()

    def _call(self, *arguments: Any) -> Any:
        return self._function(*arguments)


class QueuedForward(Forward):
    """Static shapes, and several steps a call."""

    @functools.cached_property
    def _buckets(self) -> tuple[np.ndarray, np.ndarray]:
        """Those that occur, and each step's place among them."""
        planned = list(itertools.islice(self._feed.buckets(0), self._feed.steps_in(0)))
        return np.unique(planned, return_inverse=True)

    def _results(self, batches: Any) -> Iterator:
        numbers = self._buckets[1].astype(np.int32)
        calls = np.split(numbers, range(_STEPS_AHEAD, len(numbers), _STEPS_AHEAD))
        # Of no fixed length, so that the last call needs no trace of its own.
        traced = self.traced.get_concrete_function(batches, tf.TensorSpec([None], tf.int32))
        return run_ahead((traced(batches, tf.constant(each)) for each in calls), 1)

    def _call(self, *arguments: Any) -> Any:
        batches, numbers = arguments

        def step(shape: Shape, carried: tuple) -> tuple:
            done, lists = carried
            found = self._step(batches, shape)
            return done + 1, tf.nest.map_structure(lambda a, b: a.write(done, b), lists, found)

        def empty(dtype: Any) -> tf.TensorArray:
            return tf.TensorArray(dtype, tf.size(numbers), infer_shape=False)

        spec = batches.element_spec
        rows = spec["labels"] | {"row_id": spec["row_id"]}
        dtypes = {k: tf.nest.flatten(v, expand_composites=True)[0].dtype for k, v in rows.items()}
        branches = [functools.partial(step, self._feed.shapes[n]) for n in self._buckets[0]]
        _, lists = in_turn(
            branches, numbers, (0, tf.nest.map_structure(empty, (tf.float32, dtypes)))
        )
        return tf.nest.map_structure(lambda each: each.concat(), lists)


class Function:
    """One trace for all sizes of batch. XLA, if it is used, compiles that for each."""

    def __init__(self, model: Callable, compiles: bool) -> None:
        self._function = tf.function(
            forgetting_gradients()(lambda batch: model(batch)),
            autograph=False,
            jit_compile=compiles,
        )
        self._traced: Any = None

    def __call__(self, batch: dict[str, Any]) -> np.ndarray:
        with TRACING:
            if self._traced is None:
                specs = {name: _of_any_size(each) for name, each in batch.items()}
                self._traced = self._function.get_concrete_function(specs)
        return self._traced(tf.nest.map_structure(tf.convert_to_tensor, batch)).numpy()


def _of_any_size(values: Any) -> Any:
    if isinstance(values, dict):
        return {name: tf.TensorSpec([None, None], ids.dtype) for name, ids in values.items()}
    return tf.TensorSpec([None, *values.shape[1:]], values.dtype)
