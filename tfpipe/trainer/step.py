"""The one training step, for every strategy."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.loader.batching import Shape
from tfpipe.models.network import Network
from tfpipe.trainer.feed import make_static
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.objective import Objective
from tfpipe.trainer.optimizer import AdamW, assign_here

# A layer may advance its seed this often in one step without meeting the next step's.
_SEEDS_PER_STEP = 64


@dataclass(frozen=True)
class Totals:
    """Over all replicas, since they were last taken."""

    waited_seconds: float
    loss: float
    rows: float
    tokens: float
    slots: float
    bad_updates: float


def _local_variable(shape: Any) -> tf.Variable:
    """Each replica has its own value; read from outside, they are summed."""
    return tf.Variable(
        tf.zeros(shape),
        trainable=False,
        synchronization=tf.VariableSynchronization.ON_READ,
        aggregation=tf.VariableAggregation.SUM,
    )


class Stepper:
    def __init__(
        self,
        network: Network,
        objective: Objective,
        optimizer: AdamW,
        hardware: Hardware,
        rows_per_update: float,
        accumulates: bool,
        seed: int,
    ) -> None:
        """Call it in the strategy's scope."""
        self._model, self._objective, self._optimizer = network.model, objective, optimizer
        self._strategy = hardware.strategy
        # A constant, so that a row weighs the same in a short batch as in a full one.
        self._rows_per_update = rows_per_update
        self._generators = [v for v in self._model.variables if "seed_generator" in v.path]
        self._seeds = np.random.default_rng(seed).integers(
            0, 2**30, (hardware.replicas, len(self._generators)), np.int32
        )
        self._batches = tf.Variable(0)
        self.epoch = tf.Variable(0)
        self._totals = _local_variable([5])
        self._sums = [_local_variable(v.shape) for v in optimizer.variables if accumulates]
        self._waits: list[tf.Tensor] = []
        self.step = tf.function(self._step, autograph=False)
        self.flush = tf.function(self._flush, autograph=False)

    @property
    def state(self) -> list[tf.Variable]:
        """All that a checkpoint needs. Dropout is seeded from the number of batches."""
        return [*(w.value for w in self._model.weights), *self._optimizer.state, self._batches]

    def train_on_next(self, batches: Iterator, shape: Shape | None) -> None:
        """Returns without waiting for any value from the devices."""
        self._waits.append(self.step(batches, shape))

    def take_totals(self) -> Totals:
        totals = Totals(sum(map(float, self._waits)), *self._totals.numpy().tolist())
        self._totals.assign(tf.zeros([5]))
        self._waits.clear()
        return totals

    def _step(self, batches: Iterator, shape: Shape | None) -> tf.Tensor:
        started = tf.timestamp()
        with tf.control_dependencies([started]):
            batch = next(batches)
        with tf.control_dependencies(tf.nest.flatten(batch, expand_composites=True)):
            waited = tf.timestamp() - started
        with tf.control_dependencies([waited]):  # Or the clock might be read after the step.
            batch = tf.nest.map_structure(tf.identity, batch, expand_composites=True)
        self._strategy.run(self._replica_step, (make_static(batch, shape, self._strategy),))
        return waited

    def _flush(self) -> None:
        """Applies what has been accumulated."""

        def apply_sums() -> None:
            self._apply([tf.identity(total) for total in self._sums])
            for total in self._sums:
                total.assign(tf.zeros(total.shape))

        self._strategy.run(apply_sums)

    def _replica_step(self, batch: dict[str, Any]) -> None:
        weights = batch["sample_weight"]
        with tf.GradientTape() as tape:
            with keras.StatelessScope(self._seed_states(), collect_losses=True) as scope:
                logits = tf.cast(self._model(batch["inputs"], training=True), tf.float32)
            penalties = [w.regularizer(w) for w in self._model.trainable_weights if w.regularizer]
            loss = tf.reduce_sum(self._objective.losses(logits, batch, self.epoch) * weights)
            penalty = sum(
                tf.reduce_sum(tf.cast(each, tf.float32)) for each in scope.losses + penalties
            )
            penalised = loss + penalty * tf.reduce_sum(weights)
            scaled = penalised / self._rows_per_update * self._optimizer.loss_scale
        gradients = tape.gradient(scaled, self._optimizer.variables, unconnected_gradients="zero")
        gradients = [tf.cast(tf.convert_to_tensor(gradient), tf.float32) for gradient in gradients]
        for weight in self._model.non_trainable_weights:  # Such as batch norm's statistics.
            if (value := scope.get_current_value(weight)) is not None:
                assign_here(weight.value, value)
        assign_here(self._batches, self._batches + 1)

        masks = _attention_masks(batch["inputs"])
        tokens = sum(tf.cast(tf.reduce_sum(mask), tf.float32) for mask in masks)
        slots = sum(tf.cast(tf.size(mask), tf.float32) for mask in masks)
        self._totals.assign_add(tf.stack([loss, tf.reduce_sum(weights), tokens, slots, 0]))
        for total, gradient in zip(self._sums, gradients, strict=False):
            total.assign_add(gradient)
        if not self._sums:
            self._apply(gradients)

    def _apply(self, gradients: list[tf.Tensor]) -> None:
        self._totals.assign_add(tf.stack([0, 0, 0, 0, self._optimizer.apply(gradients)]))

    def _seed_states(self) -> list[tuple[Any, tf.Tensor]]:
        """Keras's own seeds are the same on all replicas, and so would be their dropout masks."""
        seeds = tf.gather(self._seeds, tf.distribute.get_replica_context().replica_id_in_sync_group)
        counter = self._batches * _SEEDS_PER_STEP
        return [
            (state, tf.cast(tf.stack([seeds[number], counter]), state.dtype))
            for number, state in enumerate(self._generators)
        ]


def _attention_masks(inputs: Any) -> list[tf.Tensor]:
    if not isinstance(inputs, dict):
        return []
    if "attention_mask" in inputs:
        return [inputs["attention_mask"]]
    return [mask for value in inputs.values() for mask in _attention_masks(value)]
