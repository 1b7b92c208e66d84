"""Temporary folders that do not outlive their process for long, even if it is killed."""

import glob
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

_PREFIX, _LOCK, _HELD = ".tfpipe-scratch-", ".lock", ".held"


@contextmanager
def scratch_folder(parent: str | None) -> Iterator[str]:
    """Below `parent`, or the system's temporary folder. Those of dead processes are removed."""
    parent = parent or tempfile.gettempdir()
    for held in glob.glob(os.path.join(glob.escape(parent), f"{_PREFIX}*", _HELD)):
        other = os.path.dirname(held)
        with suppress(OSError), filelock.FileLock(os.path.join(other, _LOCK), timeout=0):
            shutil.rmtree(other)
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent) as folder,
        filelock.FileLock(os.path.join(folder, _LOCK)),
    ):
        os.mkdir(os.path.join(folder, _HELD))  # Only now may a free lock be taken for death.
        yield folder
