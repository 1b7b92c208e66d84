"""What runs a step on devices. A back end is one folder, with a function `hardware.start`."""

import importlib
import typing
from typing import TYPE_CHECKING

from tfpipe.plumbing import accelerators, runtime
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.recipe import Precision, Strategy

if TYPE_CHECKING:
    from tfpipe.backends.base import Backend


def choose(backend: str, strategy: str, precision: str, paths: list[str]) -> "Backend":
    """`paths` are those that every host must reach."""
    check_choice("strategy", strategy, typing.get_args(Strategy))
    check_choice("precision", precision, typing.get_args(Precision))
    found, (workers, _) = accelerators.find(), accelerators.cluster()
    if strategy == "auto" and (found.kind == "TPU" or len(workers) > 1):
        strategy = "tpu" if found.kind == "TPU" else "multi-worker"
    if strategy == "multi-worker" and not workers:
        raise UserError("multi-worker needs TF_CONFIG. For one machine, use --local-workers N.")
    if strategy == "tpu" and found.kind != "TPU":
        raise UserError(
            "A TPU was asked for, but this machine has no TPU chip and TPU_NAME names no pod. "
            "Run on a TPU VM, or leave --strategy out."
        )
    if strategy == "tpu" and precision == "float16":
        raise UserError("TPUs compute in bfloat16, not float16. Leave --precision out.")
    if (backend := runtime.start_keras(backend)) not in typing.get_args(runtime.BackendName):
        raise UserError(f"Keras runs on {backend}. Set KERAS_BACKEND to tensorflow or jax.")
    hardware = importlib.import_module(f"{__name__}.{backend}.hardware")
    return hardware.start(strategy, precision, found, paths)
