"""The back end itself: a distribution strategy and a precision."""

import functools
import importlib.metadata
import json
import os
import typing
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.backends.base import Backend, PureStep
from tfpipe.backends.feed import Feed
from tfpipe.backends.kernels import Kernels
from tfpipe.backends.tensorflow.forward import Forward
from tfpipe.backends.tensorflow.kernels import UncompiledKernels
from tfpipe.backends.tensorflow.logs import Logs
from tfpipe.backends.tensorflow.stepping import Stepper
from tfpipe.plumbing import runtime, storage
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.recipe import Precision, Strategy

_SETUP = "Run scripts/setup_tpu_vm.sh, which installs tensorflow-tpu"


@dataclass(frozen=True)
class Hardware(Backend):
    name: str
    strategy: tf.distribute.Strategy
    precision: str
    is_chief: bool = True

    @property
    def replicas(self) -> int:
        return self.strategy.num_replicas_in_sync

    @property
    def has_other_workers(self) -> bool:
        return self.name == "multi-worker"

    @property
    def compiles(self) -> bool:
        return self.name == "tpu"

    @property
    def device(self) -> str:
        return "TPU" if self.compiles else "GPU" if _gpus() else "CPU"

    @property
    def kernels(self) -> Kernels:
        return Kernels() if self.compiles else UncompiledKernels()

    def scope(self) -> AbstractContextManager:
        return self.strategy.scope()

    def stepper(self, step: PureStep, facts: dict[str, np.ndarray], feed: Feed) -> Stepper:
        return Stepper(self.strategy, step, facts, feed)

    def forward(self, function: Callable, feed: Feed) -> Forward:
        return Forward(self.strategy, function, feed, (self.name, self.device) == ("single", "CPU"))

    def logs(self, folder: str) -> Logs:
        return Logs(folder, self.is_chief)

    def gradients(self, function: Callable, weights: Sequence) -> tuple[list, Any]:
        with tf.GradientTape() as tape:
            tape.watch(weights)
            loss, others = function(weights)
        gradients = tape.gradient(loss, weights, unconnected_gradients="zero")
        return list(map(tf.convert_to_tensor, gradients)), others

    def sum_over_replicas(self, tensors: list) -> list:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensors)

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


def choose(strategy: str, precision: str, paths: list[str]) -> Hardware:
    """`paths` are those that every host must reach."""
    check_choice("strategy", strategy, typing.get_args(Strategy))
    check_choice("precision", precision, typing.get_args(Precision))
    if keras.backend.backend() != "tensorflow":
        raise UserError("tfpipe runs Keras on TensorFlow. Set KERAS_BACKEND=tensorflow.")
    name = _detect() if strategy == "auto" else strategy
    if name == "tpu":
        _check_tpu(precision, paths)
    made = _make(name)
    if precision == "auto":
        precision = "bfloat16" if name == "tpu" or _has_bfloat16() else "float32"
    return Hardware(
        name, made, precision, name != "multi-worker" or made.extended.should_checkpoint
    )


def _gpus() -> list:
    return tf.config.get_visible_devices("GPU")


def _cluster() -> dict:
    try:
        return json.loads(os.environ.get("TF_CONFIG") or "{}").get("cluster", {})
    except (ValueError, AttributeError):
        raise UserError("TF_CONFIG is not a JSON object. Fix or unset it.") from None


def _detect() -> str:
    if runtime.pod_name() or runtime.has_tpu_chip():
        return "tpu"
    if sum(map(len, _cluster().values())) > 1:
        return "multi-worker"
    return "mirrored" if len(_gpus()) > 1 else "single"


def _has_tpu_wheel() -> bool:
    installed = importlib.metadata.packages_distributions().get("tensorflow", [])
    return {name.replace("_", "-") for name in installed} == {"tensorflow-tpu"}


def _check_tpu(precision: str, paths: list[str]) -> None:
    if not (runtime.pod_name() or runtime.has_tpu_chip()):
        raise UserError(
            "A TPU was asked for, but this machine has no TPU chip and TPU_NAME names no pod. "
            "Run on a TPU VM, or leave --strategy out."
        )
    if runtime.pod_name() and (local := [path for path in paths if not storage.is_remote(path)]):
        raise UserError(
            f"TPU_NAME names a pod, whose hosts cannot all reach {local[0]}. "
            "Use a gs:// path, or unset TPU_NAME if this is a single TPU host."
        )
    if not _has_tpu_wheel():
        raise UserError(f"There is a TPU, but the installed TensorFlow cannot drive it. {_SETUP}.")
    if precision == "float16":
        raise UserError("TPUs compute in bfloat16, not float16. Leave --precision out.")


@functools.cache  # A TPU system or a cluster can be set up only once in a process.
def _make(name: str) -> tf.distribute.Strategy:
    if name == "tpu":
        return _tpu_strategy()
    if name == "multi-worker":
        if not _cluster():
            raise UserError("multi-worker needs TF_CONFIG. For one machine, use --local-workers N.")
        return tf.distribute.MultiWorkerMirroredStrategy()
    if name == "single":
        return tf.distribute.get_strategy()
    if _gpus():
        return tf.distribute.MirroredStrategy()
    with suppress(RuntimeError):  # Once TensorFlow has started, its devices are fixed.
        cpu = tf.config.list_physical_devices("CPU")[0]
        if not tf.config.get_logical_device_configuration(cpu):
            tf.config.set_logical_device_configuration(
                cpu, [tf.config.LogicalDeviceConfiguration()] * 2
            )
    return tf.distribute.MirroredStrategy(tf.config.list_logical_devices("CPU"))


def _tpu_strategy() -> tf.distribute.Strategy:
    pod = runtime.pod_name()
    if not pod and not tf.config.list_physical_devices("TPU"):
        raise UserError(
            f"There is a TPU chip, but TensorFlow does not see it. {_SETUP} and libtpu. "
            "In Python, use `tfpipe.train` before anything imports TensorFlow."
        )
    resolver = tf.distribute.cluster_resolver.TPUClusterResolver(tpu=pod or "local")
    if pod:
        tf.config.experimental_connect_to_cluster(resolver)
    tf.tpu.experimental.initialize_tpu_system(resolver)
    return tf.distribute.TPUStrategy(resolver)


def _has_bfloat16() -> bool:
    """Emulated bfloat16 is many times slower than float32."""
    if _gpus():
        details = map(tf.config.experimental.get_device_details, _gpus())
        return all(each.get("compute_capability", (0, 0)) >= (8, 0) for each in details)
    cpu = Path("/proc/cpuinfo")
    return cpu.exists() and not {"avx512_bf16", "amx_bf16"}.isdisjoint(cpu.read_text().split())
