"""Save and restore the step's state and the loop's progress.

`latest.json` is replaced only after the tensors that it names are on the disk, and the earlier
ones go only after that. So a kill or a power cut at any moment leaves a checkpoint that loads.
"""

import json
import os
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfpipe.backends.base import Stepper
from tfpipe.plumbing import folders, storage
from tfpipe.plumbing.errors import UserError, plain_disk_errors
from tfpipe.runs import format_1

_LATEST = "latest.json"


def save(folder: str, stepper: Stepper, name: str, progress: dict[str, Any]) -> None:
    """A NumPy archive of the state's tensors, by name."""
    with (
        folders.writable(folder) as local,
        zipfile.ZipFile(os.path.join(local, f"{name}.npz"), "w") as archive,
    ):
        for key in stepper.shapes():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.save(member, stepper.read(key), allow_pickle=False)
    latest = storage.to_json({"name": name, "progress": progress})
    folders.write(storage.join(folder, _LATEST), latest)
    others = storage.files_in(folder, recursive=False).keys() - {_LATEST, f"{name}.npz"}
    storage.remove_files(storage.join(folder, other) for other in others)


def restore(folder: str, stepper: Stepper) -> dict[str, Any] | None:
    """The progress that was saved with the state, or None if there is no checkpoint."""
    try:
        content = storage.read(storage.join(folder, _LATEST))
    except FileNotFoundError:
        return None
    advice, shapes = "Remove that folder to train from the start.", stepper.shapes()
    try:
        with plain_disk_errors(folder), folders.readable(folder) as local:
            latest = json.loads(content)
            with _open(os.path.join(local, latest["name"]), list(shapes)) as stored:
                for key, shape in shapes.items():
                    if (values := stored(key)) is None or values.shape != shape:
                        raise UserError(f"The checkpoint in {folder} is another model's. {advice}")
                    stepper.write(key, values)
    except UserError:
        raise
    except FileNotFoundError as error:
        raise UserError(f"{error.filename} is missing. Restore it, or remove {folder}.") from None
    except (zipfile.BadZipFile, EOFError, ValueError, KeyError):
        raise UserError(f"The checkpoint in {folder} is damaged. {advice}") from None
    return latest["progress"]


@contextmanager
def _open(prefix: str, keys: list[str]) -> Iterator[Callable[[str], np.ndarray | None]]:
    if format_1.has_checkpoint(prefix):
        with format_1.open_checkpoint(prefix, keys) as read:
            yield read
        return
    with np.load(f"{prefix}.npz", allow_pickle=False) as archive:
        yield archive.get
