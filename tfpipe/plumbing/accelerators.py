"""What this machine has, found without TensorFlow or JAX, and without the network."""

import functools
import itertools
import json
import os
import re
import shutil
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tfpipe.plumbing.errors import UserError

PCI_DEVICES = Path("/sys/bus/pci/devices")
GPU_DEVICE = Path("/dev/nvidiactl")
USE_THE_CPU = "To use the CPU, set CUDA_VISIBLE_DEVICES to nothing"

_GOOGLE = "0x1ae0"
# By PCI id, with the gigabytes of a core. v2 and v3 share theirs.
_TPUS = {
    "0x0027": ("TPU v2 or v3", 8),
    "0x005e": ("TPU v4", 32),
    "0x0062": ("TPU v5p", 95),
    "0x0063": ("TPU v5e", 16),
    "0x006f": ("TPU v6e", 32),
    "0x0076": ("TPU7x", 96),
}
_AMPERE = 8.0
_MOST_SLICES = 8


@dataclass(frozen=True)
class Accelerator:
    kind: str
    """TPU, GPU or, if there is neither, CPU."""
    name: str
    has_bfloat16: bool
    """Emulated, it is many times slower than float32."""
    memory: int = 0
    """Bytes, of the smallest core. 0 for a CPU, and for what only a back end has found."""
    gpus: tuple[str, ...] = ()
    """As CUDA_VISIBLE_DEVICES names them."""

    def precision(self, asked: str) -> str:
        return asked if asked != "auto" else "bfloat16" if self.has_bfloat16 else "float32"


def find() -> Accelerator:
    return _tpu() or _gpu(os.environ.get("CUDA_VISIBLE_DEVICES")) or cpu()


def cpu() -> Accelerator:
    flags = path.read_text().split() if (path := Path("/proc/cpuinfo")).exists() else []
    return Accelerator("CPU", "CPU", not {"avx512_bf16", "amx_bf16"}.isdisjoint(flags))


def pod_name() -> str | None:
    name = os.environ.get("TPU_NAME", "")
    return name if name not in ("", "local") else None


def cluster() -> tuple[list[str], int]:
    """The addresses of the workers in TF_CONFIG, the chief's first, and this one's number."""
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs, task = config.get("cluster", {}), config.get("task", {})
        chiefs = list(jobs.get("chief", []))
        number = int(task.get("index", 0)) + len(chiefs) * (task.get("type") == "worker")
        return [*chiefs, *jobs.get("worker", [])], number
    except (ValueError, AttributeError, TypeError):
        raise UserError("TF_CONFIG is not a JSON object of a cluster. Fix or unset it.") from None


def _tpu() -> Accelerator | None:
    """Read from the PCI bus: asking a TPU resolver can contact the cloud's metadata server."""
    name, gigabytes = "TPU pod" if pod_name() else "", 8
    for device in PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, chip = ((device / file).read_text().strip() for file in ("vendor", "device"))
            if vendor == _GOOGLE and chip in _TPUS:
                name, gigabytes = _TPUS[chip]
    return Accelerator("TPU", name, True, gigabytes * 10**9) if name else None


def _gpu(visible: str | None) -> Accelerator | None:
    # CUDA reads as far as the first entry that is no number or UUID, such as -1.
    entries = (visible or "").replace(" ", "").split(",")
    named = tuple(itertools.takewhile(re.compile(r"\d|GPU-|MIG-").match, entries))
    if (visible is not None and not named) or not (program := shutil.which("nvidia-smi")):
        return None
    if not (cards := _cards(program)):
        return None
    gpus = named or tuple(c[1] for c in cards)
    # A card is named by its number or the start of its UUID. A slice of one names no card.
    used = [c for c in cards if any(g == c[0] or c[1].startswith(g) for g in gpus)] or cards
    megabytes = min(int(c[2]) if c[2].isdigit() else 8 << 10 for c in used)
    megabytes //= _MOST_SLICES if gpus[0].startswith("MIG-") else 1
    has_bfloat16 = all(c[3][:1].isdigit() and float(c[3]) >= _AMPERE for c in used)
    return Accelerator("GPU", used[0][4], has_bfloat16, megabytes << 20, gpus)


@functools.cache
def _cards(program: str) -> list[list[str]]:
    query = [
        "--query-gpu=index,uuid,memory.total,compute_cap,name",
        "--format=csv,noheader,nounits",
    ]
    done = subprocess.run([program, *query], capture_output=True, text=True)
    if not done.returncode:
        return [line.split(", ", 4) for line in done.stdout.splitlines() if line.count(", ") >= 4]
    if GPU_DEVICE.exists():
        reason = (done.stdout + done.stderr).strip().partition("\n")[0]
        raise UserError(
            f"There is a GPU, but nvidia-smi fails: {reason} Mend the driver. {USE_THE_CPU}."
        )
    return []
