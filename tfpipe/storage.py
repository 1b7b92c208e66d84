"""Files by local path or URI, through pyarrow's file systems."""

import errno
import fnmatch
import hashlib
import json
import os
import posixpath
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from glob import iglob
from typing import Any

import pyarrow as pa
from pyarrow import fs

from tfpipe.errors import UserError

PathLike = str | os.PathLike[str]

_LOCAL = fs.LocalFileSystem()
_PARTIAL = ".partial"


def is_remote(path: str) -> bool:
    return "://" in path


def is_tensorflows_only(path: str) -> bool:
    """Whether it is on a file system that TensorFlow has, and pyarrow has not."""
    return path.startswith("ram://")


def as_path(path: PathLike) -> str:
    text = os.fspath(path).removeprefix("file://")
    return text.rstrip("/") if is_remote(text) else os.path.expanduser(text)


def absolute(path: PathLike) -> str:
    text = as_path(path)
    return text if is_remote(text) else os.path.abspath(text)


def join(folder: str, name: str) -> str:
    return name if is_remote(name) else posixpath.join(folder, name)


def _locate(path: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(path) if is_remote(path) else (_LOCAL, os.path.abspath(path))


def info(path: str) -> fs.FileInfo:
    system, inner = _locate(path)
    return system.get_file_info(inner)


def exists(path: str) -> bool:
    return info(path).type != fs.FileType.NotFound


def is_folder(path: str) -> bool:
    return info(path).type == fs.FileType.Directory


def entries(folder: str, recursive: bool = False) -> dict[str, fs.FileInfo]:
    """What a folder holds, by relative name, sorted. A missing folder holds nothing."""
    system, inner = _locate(folder)
    found = system.get_file_info(fs.FileSelector(inner, allow_not_found=True, recursive=recursive))
    start = len(inner.strip("/"))
    found.sort(key=lambda entry: entry.path)
    return {entry.path.lstrip("/")[start:].lstrip("/"): entry for entry in found}


def files_below(folder: str, skips: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Sorted. A link to nothing counts as a file, so that whoever opens it can name it.

    `skips` names the local folders not to enter.
    """
    if is_remote(folder):
        return [name for name, entry in entries(folder, recursive=True).items() if entry.is_file]
    names: list[str] = []
    visits = _Visits()
    for inner, folders, files in os.walk(folder, onerror=_unless_missing, followlinks=True):
        folders[:] = sorted(name for name in folders if not skips(name))
        visits.note(inner)
        start = os.path.relpath(inner, folder)
        names += files if start == "." else [f"{start}/{name}" for name in files]
    return sorted(names)


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


class _Visits:
    """Links can lead to one folder by many paths, and each would give its files again."""

    def __init__(self) -> None:
        self._paths: dict[str, str] = {}

    def note(self, folder: str) -> None:
        if (first := self._paths.setdefault(os.path.realpath(folder), folder)) != folder:
            raise UserError(
                f"{folder} is the same folder as {first}, through a link, so its files would "
                "count twice. Remove the link."
            )


def glob(folder: str, pattern: str) -> list[str]:
    """Files that match; wildcards count in `pattern` only, and only if no file has that name."""
    path = join(folder, pattern)
    if info(path).is_file:
        return [path]
    if not is_remote(path):
        found, visits = [], _Visits()
        for name in iglob(pattern, root_dir=folder or None, recursive=True):
            if not os.path.isdir(path := join(folder, name)):
                if not os.path.exists(path):
                    raise UserError(f"{path} is a link to {os.readlink(path)}, which is missing.")
                visits.note(os.path.dirname(path))
                found.append(path)
        return sorted(found)
    root = posixpath.dirname(re.split(r"[*?\[]", path)[0])
    return [
        candidate
        for candidate in (join(root, name) for name in files_below(root))
        if fnmatch.fnmatchcase(candidate, path.replace("**/", "*"))
        and ("**" in path or candidate.count("/") == path.count("/"))
    ]


def open_file(path: str) -> pa.NativeFile:
    system, inner = _locate(path)
    return system.open_input_file(inner)


def read(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def sha256(path: str) -> str:
    digest = hashlib.sha256()
    with open_file(path) as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def create(path: str, staging: str | None = None) -> Iterator[pa.NativeFile]:
    """A file that appears under its name only when whole.

    With `staging`, a folder on the same disk, it is built there and synced before it replaces any.
    """
    system, inner = _locate(path)
    system.create_dir(posixpath.dirname(inner))
    partial = f"{join(staging, '') if staging else inner}.{uuid.uuid4().hex}{_PARTIAL}"
    try:
        with system.open_output_stream(partial, compression=None) as file:
            yield file
        if staging:
            sync(partial)
        system.move(partial, inner)
    except BaseException:
        with suppress(OSError):
            system.delete_file(partial)
        raise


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


def is_partial(name: str) -> bool:
    """Whether this is what a killed `create` left behind."""
    return name.endswith(_PARTIAL)


def write(path: str, content: bytes | memoryview) -> None:
    with create(path) as file:
        file.write(content)


def to_json(content: Any) -> bytes:
    """Indented, but with each list of numbers on one line."""
    text = json.dumps(content, indent=1)
    return re.sub(r"\[\n[-\d\s,.e+]*\]", lambda found: "".join(found[0].split()), text).encode()


def move(source: str, target: str) -> None:
    system, inner = _locate(target)
    system.create_dir(posixpath.dirname(inner))
    system.move(_locate(source)[1], inner)


def remove(path: str) -> None:
    system, inner = _locate(path)
    if is_folder(path):
        system.delete_dir(inner)
    elif exists(path):
        system.delete_file(inner)
