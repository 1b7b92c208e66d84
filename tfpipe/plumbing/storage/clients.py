"""One client for each file system, and its failures in plain words."""

import errno
import functools
import os
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from pyarrow import fs

from tfpipe.plumbing.errors import UserError
from tfpipe.plumbing.storage.paths import is_remote, split_uri

RETRY_SECONDS = 120
"""For a request to Cloud Storage that fails in a way that may pass. pyarrow would take 900."""

_IN_FLIGHT = 32
_LOCAL = fs.LocalFileSystem()
_GOOGLES_STATUS = re.compile(r"google::cloud::Status\((\w+): (.*?)(?: error_info=|$)", re.DOTALL)


def at_once[T, R](function: Callable[[T], R], items: Iterable[T], place: str) -> Iterator[R]:
    """As `map`, but with many requests in flight if `place` is remote."""
    if not is_remote(place):
        yield from map(function, items)
        return
    with ThreadPoolExecutor(_IN_FLIGHT) as pool:
        yield from pool.map(function, items)


@functools.cache
def _client(root: str) -> tuple[fs.FileSystem, str]:
    options = f"?retry_limit_seconds={RETRY_SECONDS}" if root.startswith("gs://") else ""
    try:
        return fs.FileSystem.from_uri(f"{root}/{options}")
    except ValueError as error:
        raise UserError(f"{root} cannot be opened: {error}") from None


def locate(path: str) -> tuple[fs.FileSystem, str]:
    if not is_remote(path):
        return _LOCAL, os.path.abspath(path)
    root, name = split_uri(path)
    system, top = _client(root)
    return system, f"{top.rstrip('/')}/{name}".rstrip("/")


@contextmanager
def reaching(path: str) -> Iterator[tuple[fs.FileSystem, str]]:
    """The file system, and the path in it."""
    try:
        yield locate(path)
    except OSError as error:
        if not (found := _GOOGLES_STATUS.search(str(error))):
            raise
        raise _explained(path, *found.groups()) from None


def _explained(path: str, status: str, message: str) -> OSError:
    if status == "NOT_FOUND":
        check_bucket(path)
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
    if status == "PERMISSION_DENIED":
        return PermissionError(
            f"Access to {path} is denied (403). This account needs the role Storage Object Viewer "
            "to read, and Storage Object User to write."
        )
    if status == "UNAUTHENTICATED" or "access token" in message:
        return PermissionError(
            f"Cloud Storage got no valid credentials for {path}. Run `gcloud auth "
            "application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
        )
    answer = " ".join(message.rpartition("last message of ")[2].split())[:200]
    if "exhausted" in message:
        return ConnectionError(
            f"Retries for {path} were exhausted after {RETRY_SECONDS} seconds. Run the same "
            f"command to go on. The last answer was: {answer}"
        )
    return OSError(f"Cloud Storage refused a request for {path}: {answer}")


def check_bucket(path: str) -> None:
    """For a path that was not found: whether its whole bucket is missing."""
    if path.startswith("gs://") and not _has_bucket(root := split_uri(path)[0]):
        raise UserError(f"There is no bucket {root}. Check its name: tfpipe never creates one.")


@functools.cache
def _has_bucket(root: str) -> bool:
    """By a listing, which needs no right on the bucket itself."""
    system, inner = locate(f"{root}/.tfpipe-nothing")
    try:
        system.get_file_info(fs.FileSelector(inner))
    except OSError as error:
        found = _GOOGLES_STATUS.search(str(error))
        return not (found and found[1] == "NOT_FOUND")
    return True
