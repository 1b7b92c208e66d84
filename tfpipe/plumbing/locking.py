"""One writer at a time in a folder."""

import os
import posixpath
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError

LEASE_SECONDS = 60

_LOCK = ".tfpipe-lock"
_RENEWALS = 6

Check = Callable[[], None]
"""Raises if the folder is no longer this writer's. Call it before replacing anything."""


def exclusive(folder: str, job: str) -> AbstractContextManager[Check]:
    """Turns a second writer away; `job` is what the message calls the first."""
    if storage.is_remote(folder):
        return _lease(folder, job)
    return _lock(folder, _LOCK, _busy(folder, job))


def _busy(folder: str, job: str) -> UserError:
    return UserError(f"Another {job} is writing to {folder}. Wait for it to end.")


@contextmanager
def _lock(folder: str, name: str, refusal: UserError) -> Iterator[Check]:
    import filelock

    os.makedirs(folder, exist_ok=True)
    lock = filelock.FileLock(posixpath.join(folder, name), timeout=0)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise refusal from None
    try:
        yield lambda: None
    finally:
        lock.release()


@contextmanager
def _lease(folder: str, job: str) -> Iterator[Check]:
    """Object stores have no locks. Each writer signs in, then leaves if it sees another alive.

    It also locks a local file of that name, so that on this machine its death shows at once.
    """
    name = f"{_LOCK}-{uuid.uuid4().hex}"
    path, released, lost = storage.join(folder, name), threading.Event(), threading.Event()

    def renew() -> None:
        while not released.wait(LEASE_SECONDS / _RENEWALS):
            with suppress(OSError):
                if not storage.exists(path):
                    return lost.set()
                storage.write(path, b"")

    def check() -> None:
        if lost.is_set() or not storage.exists(path):
            raise UserError(
                f"Another {job} took over {folder} while this one could not reach it. "
                "This one stops."
            )

    renewer = threading.Thread(target=renew, daemon=True)
    with _held_here(name, _busy(folder, job)):
        storage.write(path, b"")
        renewer.start()
        try:
            _outlast_others(folder, name, job)
            yield check
        finally:
            released.set()
            renewer.join()
            with suppress(OSError):  # It lapses, and an error here would hide the first.
                storage.remove_files([path])


@contextmanager
def _held_here(name: str, refusal: UserError) -> Iterator[None]:
    with _lock(tempfile.gettempdir(), name, refusal):
        try:
            yield
        finally:
            storage.remove_files([os.path.join(tempfile.gettempdir(), name)])


def _outlast_others(folder: str, own: str, job: str) -> None:
    """Waits until each other lease is gone, or has lapsed by the bucket's clock, or is renewed."""

    def leases() -> dict[str, float]:
        files = storage.files_in(folder, recursive=False)
        return {n: file.mtime_ns / 1e9 for n, file in files.items() if n.startswith(f"{_LOCK}-")}

    others, began = leases(), time.monotonic()
    now = others.pop(own)
    for other, renewed in others.items():
        if os.access(os.path.join(tempfile.gettempdir(), other), os.W_OK):
            with _held_here(other, _busy(folder, job)):
                renewed = 0
        if (left := renewed + LEASE_SECONDS - now) > 0:
            print(f"Waiting up to {left:.0f} s to see if another {job} is alive.", file=sys.stderr)
        while time.monotonic() - began < left and (latest := leases().get(other)):
            if latest != renewed:
                raise _busy(folder, job)
            time.sleep(LEASE_SECONDS / _RENEWALS / 5)
        storage.remove_files([storage.join(folder, other)])
