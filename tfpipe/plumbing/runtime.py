"""What must be settled before TensorFlow and Keras are imported."""

import gc
import importlib.metadata
import os
import platform
import subprocess
import sys
import typing
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Literal

from tfpipe.plumbing import accelerators
from tfpipe.plumbing.accelerators import Accelerator
from tfpipe.plumbing.errors import UserError, check_choice, require_extra

BackendName = Literal["auto", "tensorflow", "jax"]
MADE_BY_TENSORFLOW = ("saved-model", "onnx")
"""The export formats that start from its graph."""

_SEES_A_GPU = (
    "import tensorflow as tf; raise SystemExit(not tf.config.list_physical_devices('GPU'))"
)
# TensorFlow would fetch 64 MiB for each opened file; its TPU build 512, and keep up to 160 GiB.
GCS_VARIABLES = {"GCS_READ_CACHE_BLOCK_SIZE_MB": "0", "GCS_READ_CACHE_MAX_SIZE_MB": "0"}
_THREADS_AN_OPERATION, _FEW_CORES = "TF_NUM_INTRAOP_THREADS", 4

_unneeded: set[str] = set()


def bound_gcs_reads() -> None:
    """TensorFlow reads these once, as it is imported. After that they would only mislead."""
    if "tensorflow" not in sys.modules:
        for name, value in GCS_VARIABLES.items():
            os.environ.setdefault(name, value)


def warn_of_unbounded_gcs_reads() -> None:
    if not GCS_VARIABLES.keys() <= os.environ.keys():
        settings = " ".join(f"{name}={value}" for name, value in GCS_VARIABLES.items())
        warnings.warn(
            "TensorFlow was imported before tfpipe, so it will fetch many times the bytes that the "
            f"loader needs from gs://. Import tfpipe first, or start Python with {settings}.",
            stacklevel=2,
        )


def start_keras(backend: str = "auto") -> str:
    """Imports Keras on that back end, and returns its name. A process can have only one."""
    check_choice("backend", backend := backend.strip().lower(), typing.get_args(BackendName))
    if "keras" not in sys.modules:
        found = accelerators.find()
        if backend == "auto":
            backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
            backend = best_backend(found) if backend == "tensorflow" else backend
        if backend == "jax":
            require_extra("jax", "jax")
        os.environ["KERAS_BACKEND"] = backend
        if found.kind != "CPU":  # Its runtime loads during the import, and may end the process.
            os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
        with _hidden(_unneeded - {backend}):
            import_tensorflow(tensorflow_variables(found) if backend == "tensorflow" else {})
            importlib.import_module("keras")
    running = importlib.import_module("keras").backend.backend()
    if backend not in ("auto", running):
        raise UserError(
            f"Keras already runs on {running} in this process, and cannot change. Set "
            f"KERAS_BACKEND={backend} before anything imports Keras or TensorFlow."
        )
    return running


def own_the_process() -> None:
    """For the command. Keras would spend up to two seconds on importing these for its extras."""
    _unneeded.update(("jax", "matplotlib", "sklearn"))


def one_core_a_batch() -> None:
    """For a process that only predicts. It is a tenth faster than cores that share each operation.

    Many cores would wait too long for the last batch.
    """
    if "tensorflow" not in sys.modules and (os.cpu_count() or 1) <= _FEW_CORES:
        os.environ.setdefault(_THREADS_AN_OPERATION, "1")


def batches_at_once() -> int:
    """On a CPU. One alone leaves cores idle between its matrix products."""
    is_alone = os.environ.get(_THREADS_AN_OPERATION) == "1"
    return min(os.cpu_count() or 1, _FEW_CORES) if is_alone else 2


@contextmanager
def _hidden(packages: set[str]) -> Iterator[None]:
    absent = packages - sys.modules.keys()
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def best_backend(found: Accelerator) -> str:
    """TensorFlow, unless only JAX can drive the accelerator."""
    if not find_spec("tensorflow"):
        return "jax"
    if not jax_can_drive(found):
        return "tensorflow"
    if found.kind == "TPU":
        return "tensorflow" if has_tpu_wheel() and found.name != "TPU7x" else "jax"
    # Only its import tells whether it finds CUDA, and that would tie Keras to it.
    is_blind = subprocess.run([sys.executable, "-c", _SEES_A_GPU], capture_output=True).returncode
    return "jax" if is_blind else "tensorflow"


def jax_can_drive(found: Accelerator) -> bool:
    plugins = {"TPU": ["libtpu"], "GPU": ["jax_cuda12_plugin", "jax_cuda13_plugin"], "CPU": []}
    return bool(find_spec("jax") and any(map(find_spec, plugins[found.kind])))


def has_tpu_wheel() -> bool:
    """And no other wheel over it, since all of them install the same files."""
    names = ("tensorflow-tpu", "tensorflow", "tensorflow-cpu")
    installed = [any(importlib.metadata.distributions(name=name)) for name in names]
    return installed == [True, False, False]


def tensorflow_variables(found: Accelerator) -> dict[str, str]:
    """Those that it needs to use this machine well."""
    variables = {}
    if platform.machine() in ("x86_64", "AMD64"):
        # Off by default without AVX-512, where it still speeds matrix products up by half.
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
    if accelerators.pod_name():
        variables["TPU_LOAD_LIBRARY"] = "0"
    elif found.kind == "TPU" and has_tpu_wheel() and find_spec("libtpu"):
        library = importlib.import_module("libtpu").get_library_path()
        variables |= {
            "PJRT_DEVICE": "TPU",
            "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": library,
        }
    return variables


def import_tensorflow(variables: dict[str, str]) -> None:
    """If it is installed, and without its start-up messages. The user's own variables are kept."""
    # Or its first operation takes all of each GPU's memory, even if it is only to load data.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    if "tensorflow" in sys.modules or not find_spec("tensorflow"):
        return
    wants_logs = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "3") != "3"
    for name, value in {"TF_CPP_MIN_LOG_LEVEL": "3", **variables}.items():
        os.environ.setdefault(name, value)
    if wants_logs:
        importlib.import_module("tensorflow")
        return
    # The first messages are written before TensorFlow reads its own log level.
    stderr, collects = os.dup(2), gc.isenabled()
    try:
        gc.disable()  # Searching the new modules for garbage takes a sixth of the import.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow").get_logger().setLevel("ERROR")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        if collects:
            gc.enable()
