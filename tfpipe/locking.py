"""One writer at a time in a folder."""

import os
import posixpath
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tfpipe import storage
from tfpipe.errors import UserError

_LOCK = ".tfpipe-lock"
_LEASE_SECONDS = 60


def exclusive(folder: str, job: str) -> AbstractContextManager[None]:
    """Turns a second writer away; `job` is what the message calls the first."""
    return _lease(folder, job) if storage.is_remote(folder) else _lock(folder, job)


def _busy(folder: str, job: str, advice: str = "") -> UserError:
    return UserError(f"Another {job} is writing to {folder}. Wait for it to end{advice}.")


@contextmanager
def _lock(folder: str, job: str) -> Iterator[None]:
    import filelock

    os.makedirs(folder, exist_ok=True)
    lock = filelock.FileLock(posixpath.join(folder, _LOCK), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise _busy(folder, job) from None
    try:
        yield
    finally:
        lock.release()


@contextmanager
def _lease(folder: str, job: str) -> Iterator[None]:
    """Object stores have no locks. Each writer signs in, then leaves if it sees another."""
    name = f"{_LOCK}-{uuid.uuid4().hex}"
    path, released = storage.join(folder, name), threading.Event()

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 4):
            with suppress(OSError):
                storage.write(path, str(time.time()).encode())

    storage.write(path, str(time.time()).encode())
    renewer = threading.Thread(target=renew, daemon=True)
    renewer.start()
    try:
        for other in storage.entries(folder).keys() - {name}:
            if other.startswith(f"{_LOCK}-") and not storage.is_partial(other):
                if time.time() - float(storage.read(storage.join(folder, other))) < _LEASE_SECONDS:
                    raise _busy(folder, job, f", or {_LEASE_SECONDS} seconds if it was killed")
                storage.remove(storage.join(folder, other))
        yield
    finally:
        released.set()
        renewer.join()
        storage.remove(path)
