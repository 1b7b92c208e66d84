"""Start JAX on this machine's devices and its cluster, or say why it cannot."""

import functools
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from tfpipe.backends.jax.programs import AXES
from tfpipe.plumbing import accelerators
from tfpipe.plumbing.accelerators import USE_THE_CPU, Accelerator
from tfpipe.plumbing.errors import UserError

_CACHE_BYTES = 4 << 30
_FIXES = {
    "TPU": 'Only one process at a time can use it. It needs: pip install ".[jax-tpu]"',
    "GPU": f'In the tfpipe checkout, run: pip install ".[jax-cuda]". {USE_THE_CPU}.',
    "CPU": "Unset JAX_PLATFORMS.",
}


def mesh_for(strategy: str, found: Accelerator) -> tuple[Mesh, Accelerator]:
    """Hosts by their devices, and what those are."""
    _configure()
    if strategy == "multi-worker":
        _join_cluster()
    is_counted = (
        "device_count" in os.environ.get("XLA_FLAGS", "") or jax.config.jax_num_cpu_devices > 0
    )
    if (strategy, found.kind) == ("mirrored", "CPU") and not is_counted:
        with suppress(RuntimeError):  # Once JAX has started, its devices are fixed.
            jax.config.update("jax_num_cpu_devices", 2)
    try:
        if found.kind == "CPU" and (kind := jax.default_backend().upper()) != "CPU":
            found = Accelerator(kind, kind, has_bfloat16=kind == "TPU")  # Unknown to tfpipe.
        devices = jax.devices(found.kind.lower())
    except RuntimeError as error:
        problem = f"This machine has a {found.name}, but JAX cannot drive it"
        raise UserError(f"{problem}: {error}\n{_FIXES[found.kind]}") from error
    devices = devices[:1] if strategy == "single" else devices
    hosts = len({device.process_index for device in devices})
    by_host = sorted(devices, key=lambda device: device.process_index)
    return Mesh(np.array(by_host).reshape(hosts, -1), AXES), found


@functools.cache
def _configure() -> None:
    if (platforms := jax.config.jax_platforms) and "cpu" not in platforms:
        jax.config.update("jax_platforms", f"{platforms},cpu")  # Keras's variables lie there.
    if tensorflow := sys.modules.get("tensorflow"):  # It only loads the data.
        with suppress(RuntimeError):  # Once it has started, its devices are fixed.
            tensorflow.config.set_visible_devices([], "GPU")
    if jax.config.jax_compilation_cache_dir is None:
        # Not in the run's folder: a cached program is code, and runs are passed around.
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "tfpipe" / "jax"))
        jax.config.update("jax_compilation_cache_max_size", _CACHE_BYTES)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@functools.cache
def _join_cluster() -> None:
    """Only as TF_CONFIG says. Left to itself, JAX would ask the cloud's metadata server."""
    addresses, number = accelerators.cluster()
    handler = signal.getsignal(signal.SIGTERM)
    jax.distributed.initialize(
        addresses[0],
        len(addresses),
        number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=addresses[0] if addresses[0].startswith("127.") else None,
    )
    if threading.current_thread() is threading.main_thread():  # JAX has taken the signal over.
        signal.signal(signal.SIGTERM, handler)
