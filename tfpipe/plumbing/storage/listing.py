"""What is where."""

import fnmatch
import os
import posixpath
import re
from collections.abc import Callable
from glob import iglob

from pyarrow import fs

from tfpipe.plumbing.errors import UserError
from tfpipe.plumbing.storage.clients import check_bucket, reaching
from tfpipe.plumbing.storage.paths import is_remote, join, split_uri

_WILDCARD = r"[*?\[]"


def info(path: str) -> fs.FileInfo:
    with reaching(path) as (system, inner):
        # Rights on objects do not allow a look at the bucket itself.
        is_bucket = is_remote(path) and not split_uri(path)[1]
        found = (
            fs.FileInfo(inner, fs.FileType.Directory) if is_bucket else system.get_file_info(inner)
        )
    if is_bucket or found.type == fs.FileType.NotFound:
        check_bucket(path)
    return found


def exists(path: str) -> bool:
    return info(path).type != fs.FileType.NotFound


def is_folder(path: str) -> bool:
    return info(path).type == fs.FileType.Directory


def files_in(folder: str, recursive: bool = True) -> dict[str, fs.FileInfo]:
    """By relative name, sorted. A missing folder holds nothing."""
    return {name: entry for name, entry in _listed(folder, recursive).items() if entry.is_file}


def entries(folder: str) -> dict[str, bool]:
    """The names in a folder, sorted, each with whether it is a file."""
    # A bucket's folders show only in the names of the files below them.
    found = _listed(folder, recursive=is_remote(folder))
    return {name.split("/")[0]: entry.is_file and "/" not in name for name, entry in found.items()}


def _listed(folder: str, recursive: bool) -> dict[str, fs.FileInfo]:
    with reaching(folder) as (system, inner):
        selector = fs.FileSelector(inner, allow_not_found=True, recursive=recursive)
        found = sorted(system.get_file_info(selector), key=lambda entry: entry.path)
    if not found:
        check_bucket(folder)
    start = len(inner.strip("/"))
    named = ((entry.path.lstrip("/")[start:].strip("/"), entry) for entry in found)
    return {name: entry for name, entry in named if name}


def files_below(folder: str, skips: Callable[[str], bool] = lambda _: False) -> list[str]:
    """Sorted. A link to nothing counts as a file, so that whoever opens it can name it.

    `skips` names the local folders not to enter.
    """
    if is_remote(folder):
        return list(files_in(folder))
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
    if not re.search(_WILDCARD, path):
        return []
    root = posixpath.dirname(re.split(_WILDCARD, path)[0])
    is_deep = "**" in path or "/" in path[len(root) + 1 :]
    return [
        candidate
        for candidate in (join(root, name) for name in files_in(root, is_deep))
        if fnmatch.fnmatchcase(candidate, path.replace("**/", "*"))
        and ("**" in path or candidate.count("/") == path.count("/"))
    ]
