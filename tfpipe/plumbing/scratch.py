"""Temporary folders that do not outlive their process for long, even if it is killed."""

import glob
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import filelock

_PREFIX, _DIGITS = ".tfpipe-scratch-", 32


@contextmanager
def scratch_folder(parent: str | None) -> Iterator[str]:
    """Below `parent`, or the system's temporary folder. Those of dead processes are removed."""
    start = os.path.join(os.path.abspath(parent or tempfile.gettempdir()), _PREFIX)
    for other in glob.glob(glob.escape(start) + "[0-9a-f]" * _DIGITS):
        with suppress(OSError), _owning(other):
            pass
    with _owning(folder := start + uuid.uuid4().hex):
        os.mkdir(folder, 0o700)
        yield folder


@contextmanager
def _owning(folder: str) -> Iterator[None]:
    """Removes the folder at the end. Raises at once if its owner is alive.

    The lock lies beside it: to try a lock is to create its file, which inside the folder would
    get in the way of an owner that is removing it.
    """
    with filelock.FileLock(lock := f"{folder}.lock", timeout=0):
        try:
            yield
        finally:
            shutil.rmtree(folder, ignore_errors=True)  # What is left goes with the next job.
            with suppress(OSError):
                os.remove(lock)
