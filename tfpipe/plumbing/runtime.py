"""What must be settled before TensorFlow is imported."""

import gc
import importlib
import os
import platform
import sys
import warnings
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")

_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x005e", "0x0062", "0x0063", "0x006f"}  # v2/v3, v4, v5p, v5e, v6e

# TensorFlow would fetch 64 MiB for each opened file; its TPU build 512, and keep up to 160 GiB.
GCS_VARIABLES = {"GCS_READ_CACHE_BLOCK_SIZE_MB": "0", "GCS_READ_CACHE_MAX_SIZE_MB": "0"}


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


def has_tpu_chip() -> bool:
    """Read from the PCI bus: asking a TPU resolver can contact the cloud's metadata server."""
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, chip = ((device / name).read_text().strip() for name in ("vendor", "device"))
            if vendor == _GOOGLE and chip in _TPU_CHIPS:
                return True
    return False


def pod_name() -> str | None:
    name = os.environ.get("TPU_NAME", "")
    return name if name not in ("", "local") else None


def accelerator_environment() -> dict[str, str]:
    """The variables that TensorFlow needs to use this machine well."""
    variables = {"KERAS_BACKEND": "tensorflow"}
    if platform.machine() in ("x86_64", "AMD64"):
        # Off by default without AVX-512, where it still speeds matrix products up by half.
        variables["TF_ENABLE_ONEDNN_OPTS"] = "1"
    if pod_name():
        variables["TPU_LOAD_LIBRARY"] = "0"
    elif has_tpu_chip() and find_spec("libtpu"):
        variables |= {
            "PJRT_DEVICE": "TPU",
            "NEXT_PLUGGABLE_DEVICE_USE_C_API": "true",
            "TF_PLUGGABLE_DEVICE_LIBRARY_PATH": importlib.import_module(
                "libtpu"
            ).get_library_path(),
        }
    return variables


def import_tensorflow(variables: dict[str, str]) -> None:
    """Imports it without its start-up messages. Variables that the user has set are kept."""
    if "tensorflow" in sys.modules:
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
