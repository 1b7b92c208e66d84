"""A run's files, through TensorFlow's file systems, so that a run may live on gs://."""

import os
import posixpath
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import tensorflow as tf

from tfpipe import storage
from tfpipe.errors import UserError, listing, plain_disk_errors
from tfpipe.scratch import scratch_folder

gfile = tf.io.gfile

_UNFINISHED = ".tfpipe-unfinished"


@contextmanager
def _replacing(path: str) -> Iterator[str]:
    """A path to write to. The file then takes the place of `path`, whole and synced."""
    folder, name = posixpath.split(path)
    partial = storage.join(folder, f".{name}.partial")
    try:
        with plain_disk_errors(path):
            gfile.makedirs(folder)
            yield partial
            storage.sync(partial)
            gfile.rename(partial, path, overwrite=True)
            storage.sync(folder)
    except BaseException:
        with suppress(tf.errors.OpError):
            gfile.remove(partial)
        raise


def write(path: str, content: bytes) -> None:
    with _replacing(path) as partial, gfile.GFile(partial, "wb") as file:
        file.write(content)


def copy_folder(source: str, target: str) -> None:
    """All but hidden files."""
    for name in gfile.listdir(source):
        if not name.startswith("."):
            if gfile.isdir(path := storage.join(source, name)):
                copy_folder(path, storage.join(target, name))
            else:
                with _replacing(storage.join(target, name)) as partial:
                    gfile.copy(path, partial, overwrite=True)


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
        gfile.makedirs(folder)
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
    marker, is_new = storage.join(folder, _UNFINISHED), not gfile.exists(folder)
    if not gfile.exists(marker):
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
    gfile.remove(marker)


def check_is_empty(folder: str, purpose: str) -> None:
    if gfile.exists(folder):
        names = gfile.listdir(folder) if gfile.isdir(folder) else [posixpath.basename(folder)]
        if others := sorted(name for name in names if not name.startswith(".")):
            raise UserError(
                f"{folder} holds other files ({listing(others, 3)}). "
                f"Give a new or empty folder for {purpose}."
            )
