"""A run's files, through TensorFlow's file systems, so that a run may live on gs://."""

import os
import posixpath
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import tensorflow as tf

from tfpipe import storage
from tfpipe.errors import UserError, listing

gfile = tf.io.gfile


def _hidden(path: str) -> str:
    folder, name = posixpath.split(path)
    gfile.makedirs(folder)
    return storage.join(folder, f".{name}.partial")


def write(path: str, content: bytes) -> None:
    """The file appears only when whole."""
    with gfile.GFile(partial := _hidden(path), "wb") as file:
        file.write(content)
    gfile.rename(partial, path, overwrite=True)


def copy_folder(source: str, target: str) -> None:
    """The files directly in `source`. Each appears only when whole."""
    for name in gfile.listdir(source):
        if not name.startswith(".") and not gfile.isdir(storage.join(source, name)):
            partial = _hidden(path := storage.join(target, name))
            gfile.copy(storage.join(source, name), partial, overwrite=True)
            gfile.rename(partial, path, overwrite=True)


@contextmanager
def readable(folder: str) -> Iterator[str]:
    """`folder` on the local disk, for libraries that read nothing else."""
    if not storage.is_remote(folder):
        yield folder
        return
    with tempfile.TemporaryDirectory() as local:
        copy_folder(folder, local)
        yield local


@contextmanager
def writable(folder: str) -> Iterator[str]:
    """A local folder whose files then replace those of the same names in `folder`."""
    is_remote = storage.is_remote(folder)
    gfile.makedirs(folder)
    with tempfile.TemporaryDirectory(prefix=".", dir=None if is_remote else folder) as local:
        yield local
        if is_remote:
            copy_folder(local, folder)
        else:
            for name in os.listdir(local):
                os.replace(os.path.join(local, name), os.path.join(folder, name))


def check_is_empty(folder: str, purpose: str) -> None:
    if gfile.exists(folder):
        names = gfile.listdir(folder) if gfile.isdir(folder) else [posixpath.basename(folder)]
        if others := sorted(name for name in names if not name.startswith(".")):
            raise UserError(
                f"{folder} holds other files ({listing(others, 3)}). "
                f"Give a new or empty folder for {purpose}."
            )
