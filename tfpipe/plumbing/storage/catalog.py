"""The sizes and times of many files, in few requests."""

import posixpath
from collections.abc import Sequence
from functools import partial

from pyarrow import fs

from tfpipe.plumbing.storage.clients import at_once
from tfpipe.plumbing.storage.listing import files_in, info
from tfpipe.plumbing.storage.paths import is_remote, split_uri

Stamp = tuple[int, int]
"""Bytes, and the time of the last change in nanoseconds."""

# A listing may run to millions of names, so it must replace more requests than this.
_FEW = 16


class Catalog:
    """It remembers what it has listed, so use one only while those files stand still."""

    def __init__(self) -> None:
        self._known: dict[str, Stamp | None] = {}

    def stamps(self, paths: Sequence[str]) -> list[Stamp | None]:
        """None where there is no file."""
        self._learn({path for path in paths if is_remote(path) and path not in self._known})
        return [self._known[path] if is_remote(path) else _stamp(info(path)) for path in paths]

    def sizes(self, paths: Sequence[str]) -> list[int | None]:
        return [stamp and stamp[0] for stamp in self.stamps(paths)]

    def _learn(self, paths: set[str]) -> None:
        place = next(iter(paths), "")
        if len(paths) <= _FEW:
            self._known.update(zip(paths, map(_stamp, at_once(info, paths, place)), strict=True))
            return
        folders, recursive = set(map(_parent, paths)), False
        while len(folders) * _FEW > len(paths) and (above := set(map(_parent, folders))) != folders:
            folders, recursive = above, True
        self._known.update(dict.fromkeys(paths))
        listings = at_once(partial(files_in, recursive=recursive), folders, place)
        for folder, files in zip(folders, listings, strict=True):
            self._known.update((f"{folder}/{name}", _stamp(file)) for name, file in files.items())


def _parent(uri: str) -> str:
    return posixpath.dirname(uri) if split_uri(uri)[1] else uri


def _stamp(file: fs.FileInfo) -> Stamp | None:
    return (file.size, file.mtime_ns or 0) if file.is_file else None
