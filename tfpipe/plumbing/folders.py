"""Whole folders of a run or an export, for libraries that use only the local disk."""

import os
import posixpath
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing, plain_disk_errors
from tfpipe.plumbing.scratch import scratch_folder

_UNFINISHED = ".tfpipe-unfinished"


def write(path: str, content: bytes) -> None:
    with plain_disk_errors(path):
        storage.write(path, content, durable=True)


def copy_folder(source: str, target: str) -> None:
    """All but hidden files."""

    def copy(name: str) -> None:
        storage.copy(storage.join(source, name), storage.join(target, name))

    names = [name for name in storage.files_below(source) if "/." not in f"/{name}"]
    list(storage.at_once(copy, names, source if storage.is_remote(source) else target))


@contextmanager
def readable(folder: str) -> Iterator[str]:
    """`folder` on the local disk, for libraries that read nothing else."""
    if not storage.is_remote(folder):
        yield folder
        return
    with scratch_folder(None) as local:
        copy_folder(folder, local)
        yield local


@contextmanager
def writable(folder: str) -> Iterator[str]:
    """A local folder whose files then replace those of the same names in `folder`."""
    is_remote = storage.is_remote(folder)
    with plain_disk_errors(folder):
        if not is_remote:
            os.makedirs(folder, exist_ok=True)
        with scratch_folder(None if is_remote else folder) as scratch:
            os.mkdir(local := os.path.join(scratch, "new"))
            yield local
            if is_remote:
                copy_folder(local, folder)
                return
            for name in storage.files_below(local):
                storage.sync(os.path.join(local, name))
            for name in os.listdir(local):
                if os.path.isdir(target := os.path.join(folder, name)):
                    shutil.rmtree(target)
                os.replace(os.path.join(local, name), target)
            storage.sync(folder)


@contextmanager
def new_folder(folder: str, purpose: str) -> Iterator[str]:
    """As `writable`, for a folder that is new, empty, or left unfinished by this function."""
    marker, is_new = storage.join(folder, _UNFINISHED), not storage.exists(folder)
    if not storage.exists(marker):
        check_is_empty(folder, purpose)
    try:
        with writable(folder) as local:
            yield local
            write(marker, b"")
    except BaseException:
        with suppress(OSError):
            if is_new:
                os.rmdir(folder)
        raise
    storage.remove_files([marker])


def check_is_empty(folder: str, purpose: str) -> None:
    names = (
        [posixpath.basename(folder)] if storage.info(folder).is_file else storage.entries(folder)
    )
    if others := [name for name in names if not name.startswith(".")]:
        raise occupied(folder, others, purpose)


def occupied(folder: storage.PathLike, others: Iterable[str], purpose: str) -> UserError:
    return UserError(
        f"{folder} holds other files ({listing(others, 3)}). "
        f"Give a new or empty folder for {purpose}."
    )
