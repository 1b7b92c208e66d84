"""Save and restore all variables and the loop's progress.

`latest.json` is replaced only after the variables that it names are on the disk, and the earlier
ones go only after that. So a kill or a power cut at any moment leaves a checkpoint that loads.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe import storage
from tfpipe.errors import UserError, plain_disk_errors
from tfpipe.scratch import scratch_folder
from tfpipe.trainer import files

_LATEST = "latest.json"


def save(folder: str, variables: list[tf.Variable], name: str, progress: dict[str, Any]) -> None:
    """Reads this worker's copies only, so the chief can save without the others."""
    with (
        files.writable(folder) as local,
        zipfile.ZipFile(os.path.join(local, f"{name}.npz"), "w") as archive,
    ):
        for number, variable in enumerate(variables):
            with archive.open(f"{number}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(variable.read_value()), allow_pickle=False)
    files.write(
        storage.join(folder, _LATEST), storage.to_json({"name": name, "progress": progress})
    )
    others = storage.files_in(folder, recursive=False).keys() - {_LATEST, f"{name}.npz"}
    storage.remove_files(storage.join(folder, other) for other in others)


def restore(folder: str, variables: list[tf.Variable]) -> dict[str, Any] | None:
    """The progress that was saved with them, or None if there is no checkpoint."""
    try:
        content = storage.read(storage.join(folder, _LATEST))
    except FileNotFoundError:
        return None
    advice = "Remove that folder to train from the start."
    try:
        with plain_disk_errors(folder), files.readable(folder) as local:
            latest = json.loads(content)
            with _open(os.path.join(local, latest["name"])) as stored:
                for number, variable in enumerate(variables):
                    if (values := stored(str(number))) is None or values.shape != variable.shape:
                        raise UserError(f"The checkpoint in {folder} is another model's. {advice}")
                    variable.assign(values.view(variable.dtype.as_numpy_dtype))
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Restore it, or remove {folder}.") from None
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError, tf.errors.DataLossError):
        raise UserError(f"The checkpoint in {folder} is damaged. {advice}") from None
    return latest["progress"]


@contextmanager
def _open(prefix: str) -> Iterator[Callable[[str], np.ndarray | None]]:
    if not os.path.exists(f"{prefix}.index"):
        with np.load(f"{prefix}.npz", allow_pickle=False) as archive:
            yield archive.get
        return
    # Run format 1. TensorFlow takes a checkpoint's path for a pattern, so it gets a plain one.
    with scratch_folder(None) as plain:
        for suffix in (".index", ".data-00000-of-00001"):
            os.stat(prefix + suffix)
            os.symlink(prefix + suffix, os.path.join(plain, f"state{suffix}"))
        reader = tf.train.load_checkpoint(os.path.join(plain, "state"))
        yield lambda key: np.asarray(reader.get_tensor(key)) if reader.has_tensor(key) else None
