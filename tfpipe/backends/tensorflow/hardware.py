"""The back end itself: a distribution strategy, and how much of a step XLA compiles."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfpipe.backends.base import Backend, PureStep, Whole, outputs_and_rows
from tfpipe.backends.feed import Feed
from tfpipe.backends.kernels import Kernels
from tfpipe.backends.tensorflow import strategies
from tfpipe.backends.tensorflow.forward import Forward, Function, QueuedForward, ThreadedForward
from tfpipe.backends.tensorflow.kernels import UncompiledKernels
from tfpipe.backends.tensorflow.stepping import QueuedStepper, Stepper
from tfpipe.plumbing import accelerators
from tfpipe.plumbing.accelerators import Accelerator


def start(name: str, precision: str, found: Accelerator, paths: list[str]) -> "Hardware":
    if found.kind == "TPU" and name != "tpu":  # No other strategy reaches it.
        found = accelerators.cpu()
    strategies.check(found, paths)
    gpus = tf.config.get_visible_devices("GPU")
    if name == "auto":
        name = "mirrored" if len(gpus) > 1 else "single"
    if found.kind == "GPU" and not gpus:  # The program has hidden them.
        found = accelerators.cpu()
    is_foreign = found.kind == "CPU" and bool(gpus)  # Another maker's plug-in may have no XLA.
    found = Accelerator("GPU", "GPU", False) if is_foreign else found
    made = Hardware.of(name, strategies.make(name), found.precision(precision), found)
    return made.uncompiled() if is_foreign else made


@dataclass(frozen=True, kw_only=True)
class Hardware(Backend):
    title = "TensorFlow"

    strategy: tf.distribute.Strategy

    @classmethod
    def of(
        cls, name: str, strategy: tf.distribute.Strategy, precision: str, found: Accelerator
    ) -> Self:
        compiles = found.kind != "CPU"
        return cls(
            name=name,
            strategy=strategy,
            precision=precision,
            accelerator=found,
            kernels=Kernels() if compiles else UncompiledKernels(fuses=found.has_bfloat16),
            compiles=compiles,
            is_chief=name != "multi-worker" or strategy.extended.should_checkpoint,
        )

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def has_other_workers(self) -> bool:
        return self.name == "multi-worker"

    def scope(self) -> AbstractContextManager:
        return self.strategy.scope()

    def for_layers(self, layers: list) -> Self:
        """On GPUs, a compiled piece cannot hold a batch norm's meeting with the other replicas."""
        meets = any(getattr(each, "synchronized", False) and each.trainable for each in layers)
        suits = all(each.supports_jit for each in layers) and not (meets and self.replicas > 1)
        return self if suits or self.device != "GPU" else self.uncompiled()

    def uncompiled(self) -> Self:
        return replace(self, compiles=False, kernels=UncompiledKernels())

    def stepper(self, step: PureStep, facts: dict[str, np.ndarray], feed: Feed) -> Stepper:
        return (QueuedStepper if self.compiles else Stepper)(self.strategy, step, facts, feed)

    def forward(self, model: Callable, weights: list, feed: Feed) -> Forward:
        apply = functools.partial(outputs_and_rows, self.as_piece(model))
        if (self.name, self.device) == ("single", "CPU"):
            return ThreadedForward(self.strategy, apply, feed)
        return (QueuedForward if self.compiles else Forward)(self.strategy, apply, feed)

    def function(self, model: Callable, weights: list) -> Callable[[Any], np.ndarray]:
        return Function(model, self.compiles)

    def profiling(self, folder: str) -> AbstractContextManager:
        return tf.profiler.experimental.Profile(folder)

    def as_piece[T](self, function: Callable[..., T]) -> Callable[..., T]:
        if not self.compiles or self.device == "TPU":  # Its strategy compiles all of a step.
            return function
        return tf.function(function, jit_compile=True, autograph=False)

    def gradients(
        self, function: Callable, weights: Sequence, wholes: Sequence[Whole]
    ) -> tuple[list, Any]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss, others = function(weights)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return list(map(tf.convert_to_tensor, gradients)), others

    def sum_over_replicas(self, gradients: list) -> list:
        # TensorFlow's NCCL ops take no bfloat16.
        sent = tf.bfloat16 if (self.device, self.precision) == ("TPU", "bfloat16") else tf.float32
        narrow = [tf.cast(each, sent) for each in gradients]
        summed = tf.distribute.get_replica_context().all_reduce("SUM", narrow)
        return [tf.cast(each, tf.float32) for each in summed]

    def squared_norm(self, gradients: list, whole_shapes: Sequence[tuple]) -> Any:
        return 2 * tf.reduce_sum(list(map(tf.nn.l2_loss, gradients)))

    def replica_number(self) -> Any:
        return tf.distribute.get_replica_context().replica_id_in_sync_group

    def total(self, value: float) -> float:
        if not self.has_other_workers:
            return value
        local = len(self.strategy.extended.worker_devices)
        shares = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(value / local, tf.float64)
        )
        return float(self.strategy.reduce("SUM", shares, axis=None))
