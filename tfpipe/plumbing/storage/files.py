"""Read, write, move and remove files."""

import errno
import hashlib
import json
import mmap
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import pyarrow as pa

from tfpipe.plumbing.storage.clients import at_once, locate, reaching
from tfpipe.plumbing.storage.listing import files_in
from tfpipe.plumbing.storage.paths import is_remote, join

_PARTIAL = ".partial"
_BLOCK_BYTES = 1 << 20


@contextmanager
def open_file(path: str, seeks: bool = True) -> Iterator[pa.NativeFile]:
    """Without `seeks`, a bucket is spared a request."""
    with (
        reaching(path) as (system, inner),
        system.open_input_file(inner) if seeks else system.open_input_stream(inner, None) as file,
    ):
        yield file


def blocks(path: str, size: int = _BLOCK_BYTES) -> Iterator[bytes]:
    with open_file(path, seeks=False) as file:
        while block := file.read(size):
            yield block


def read(path: str, most: int | None = None) -> bytes:
    """All of a file, or, if it has over `most` bytes, a little more than that."""
    if not is_remote(path):
        with open(path, "rb") as file:
            return file.read(-1 if most is None else min(most, os.path.getsize(path)) + 1)
    found, size = [], 0
    for block in blocks(path):
        found.append(block)
        if most is not None and (size := size + len(block)) > most:
            break
    return b"".join(found)


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    for block in blocks(path):
        digest.update(block)
    return digest.hexdigest()


@contextmanager
def create(path: str, durable: bool = False, staging: str | None = None) -> Iterator[pa.NativeFile]:
    """A file that appears under its name only when whole; if `durable`, also only when synced.

    It is built in `staging`, a folder on the same disk, or else beside its place.
    """
    if is_remote(path):
        with tempfile.TemporaryFile() as spool:
            with pa.OSFile(os.dup(spool.fileno()), "w") as file:
                yield file
            _upload(spool, path)
        return
    folder, name = os.path.split(os.path.abspath(path))
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(staging or folder, f".{name[:100]}.{uuid.uuid4().hex}{_PARTIAL}")
    try:
        with pa.OSFile(partial, "w") as file:
            yield file
        if durable:
            sync(partial)
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.remove(partial)
        raise
    if durable:
        sync(folder)


def write(path: str, content: Any, durable: bool = False) -> None:
    """`content` is bytes or a buffer."""
    if not is_remote(path):
        with create(path, durable) as file:
            file.write(content)
        return
    # In one call: an upload that is closed early would leave a short object under the name.
    with reaching(path) as (system, inner), system.open_output_stream(inner, None) as file:
        file.write(content)


def _upload(file: Any, path: str) -> None:
    is_empty = not os.fstat(file.fileno()).st_size
    write(path, b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def copy(source: str, target: str) -> None:
    if is_remote(target) and not is_remote(source):
        with open(source, "rb") as local:
            _upload(local, target)
        return
    with create(target) as file:
        for block in blocks(source):
            file.write(block)


def move(source: str, target: str) -> None:
    """In a bucket, and into one, this is a copy and then a removal."""
    if not is_remote(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(source, target)
    elif is_remote(source):
        with reaching(target) as (system, inner):
            system.copy_file(locate(source)[1], inner)
        remove_files([source])
    else:
        copy(source, target)
        os.remove(source)


def remove_files(paths: Iterable[str]) -> None:
    """Those that are there."""

    def remove_file(path: str) -> None:
        with suppress(FileNotFoundError), reaching(path) as (system, inner):
            system.delete_file(inner)

    paths = list(paths)
    list(at_once(remove_file, paths, next(iter(paths), "")))


def remove(folder: str) -> None:
    """With all that it holds, if it is there."""
    if is_remote(folder):
        remove_files(join(folder, name) for name in files_in(folder))
    elif os.path.exists(folder):
        shutil.rmtree(folder)


def sync(path: str) -> None:
    """Makes a local file, or a folder's list of names, outlast a power cut."""
    if not is_remote(path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some mounts cannot sync.
                raise
        finally:
            os.close(descriptor)


def to_json(content: Any) -> bytes:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(content, indent=1)
    return re.sub(r"\[\n[-\d\s,.e+]*\]", lambda found: "".join(found[0].split()), text).encode()
