"""The pure step under a strategy: its state lies in variables, which take what it returns."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.backends import base
from tfpipe.backends.base import PureStep, State, Totals
from tfpipe.backends.feed import Feed
from tfpipe.backends.tensorflow.distributing import distribute, in_turn, next_batch
from tfpipe.backends.tensorflow.kernels import assign_here, forgetting_gradients
from tfpipe.loader.batching import Shape

_STEPS_A_CALL = 25


def _local_variable(values: Any) -> tf.Variable:
    """Each replica has its own value; read from outside, they are summed."""
    return tf.Variable(
        values,
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


class Stepper(base.Stepper):
    """One trace serves all shapes, and each step is a call."""

    def __init__(
        self, strategy: tf.distribute.Strategy, step: PureStep, facts: State, feed: Feed
    ) -> None:
        self._strategy, self._step, self._feed = strategy, step, feed
        with strategy.scope():
            self._shared = {name: weight.value for name, weight in step.weights.items()}
            self._shared |= {name: tf.Variable(each) for name, each in step.first_state().items()}
            self._sums = {name: _local_variable(each) for name, each in step.first_sums().items()}
            self._facts = {name: tf.Variable(each) for name, each in facts.items()}
            self._totals = _local_variable(tf.zeros([len(Totals._fields)]))
        self._waits: list[tf.Tensor] = []
        self._traced_learn = tf.function(self._learn, autograph=False)
        self._traced_flush = tf.function(self._flush, autograph=False)

    def start(self, batch: int) -> None:
        self._batches = distribute(self._feed, self._strategy, batch)

    def set_facts(self, facts: dict[str, np.ndarray]) -> None:
        for name, values in facts.items():
            self._facts[name].assign(values)

    def learn(self) -> None:
        self._waits.append(self._traced_learn(self._batches))

    def flush(self) -> None:
        self._traced_flush()

    def take_totals(self) -> tuple[Totals, float]:
        totals, waited = self._totals.numpy().tolist(), float(tf.reduce_sum(self._waits))
        self._totals.assign(tf.zeros([len(totals)]))
        self._waits.clear()
        return Totals(*totals), waited

    def update_model(self) -> None:
        """They are the state's own."""

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(variable.shape) for name, variable in self._shared.items()}

    def read(self, name: str) -> np.ndarray:
        return np.asarray(self._shared[name].read_value())

    def write(self, name: str, values: np.ndarray) -> None:
        variable = self._shared[name]  # NumPy stores bfloat16 as bytes.
        variable.assign(values.view(variable.dtype.as_numpy_dtype))

    def _learn(self, batches: Iterator, shape: Shape | None = None) -> tf.Tensor:
        """Returns the seconds that it waited for the batch."""
        started = tf.timestamp()
        with tf.control_dependencies([started]):
            batch = next_batch(batches, shape, self._strategy)
        with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
            waited = tf.timestamp() - started

        def on_replica(batch: Any) -> None:
            if shape is None:  # Or a CPU, busy with the step, might read the clock only after it.
                with tf.control_dependencies([waited]):
                    batch = tf.nest.map_structure(tf.identity, batch)
            self._store(*self._step.learn(*self._given(), batch))

        with forgetting_gradients():
            self._strategy.run(on_replica, (batch,))
        return waited

    def _flush(self) -> None:
        self._strategy.run(lambda: self._store(*self._step.flush(*self._given())))

    def _given(self) -> tuple[State, State]:
        """State and facts. An int32 variable lies on the host, out of reach of XLA on a GPU."""
        state, facts = (
            {name: tf.identity(v) if v.dtype == tf.int32 else v for name, v in variables.items()}
            for variables in (self._shared | self._sums, self._facts)
        )
        return state, facts

    def _store(self, state: State, totals: Totals) -> None:
        for name, variable in self._shared.items():
            if state[name] is not variable:
                assign_here(variable, state[name])
        for name, variable in self._sums.items():
            variable.assign(state[name])
        self._totals.assign_add(tf.stack(totals))


class QueuedStepper(Stepper):
    """Static shapes. Steps are noted, and then run by one call, so no device waits for Python."""

    def start(self, batch: int) -> None:
        super().start(batch)
        self._buckets, self._queue = self._feed.buckets(batch), list[int]()
        self.traced_steps = tf.function(self._steps, autograph=False).get_concrete_function(
            self._batches, tf.TensorSpec([None], tf.int32)
        )

    def set_facts(self, facts: dict[str, np.ndarray]) -> None:
        self._run_queue()
        super().set_facts(facts)

    def learn(self) -> None:
        self._queue.append(next(self._buckets))
        if len(self._queue) >= _STEPS_A_CALL:
            self._run_queue()

    def flush(self) -> None:
        self._queue.append(len(self._feed.shapes))

    def take_totals(self) -> tuple[Totals, float]:
        self._run_queue()
        return super().take_totals()

    def _run_queue(self) -> None:
        if self._queue:
            self._waits.append(self.traced_steps(self._batches, tf.constant(self._queue)))
            self._queue.clear()

    def _steps(self, batches: Iterator, numbers: tf.Tensor) -> tf.Tensor:
        def learn(shape: Shape, waited: tf.Tensor) -> tf.Tensor:
            return waited + self._learn(batches, shape)

        def flush(waited: tf.Tensor) -> tf.Tensor:
            self._flush()
            return waited

        branches = [functools.partial(learn, shape) for shape in self._feed.shapes]
        return in_turn(
            [*branches, *[flush] * bool(self._sums)], numbers, tf.constant(0, tf.float64)
        )
