"""A folder tree as a table: a row for each file, with columns `path`, `folder` and `name`."""

import posixpath
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from tfpipe import storage
from tfpipe.converter.readers.block import Block, find_columns
from tfpipe.errors import UserError

# What systems and people leave beside pictures. Any other file is a row, and fails if unreadable.
_STRAY_NAMES = {"dicomdir", "license", "licence", "readme", "icon\r"}
_STRAY_TYPES = {".aae", ".csv", ".db", ".html", ".ini", ".ipynb", ".json", ".jsonl", ".log", ".md"}
_STRAY_TYPES |= {".pdf", ".py", ".tsv", ".txt", ".xlsx", ".xml", ".xmp", ".yaml", ".yml", ".zip"}
_COLUMNS = ("path", "folder", "name")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() == "__macosx"


def _is_stray(relative: str) -> bool:
    parts = relative.lower().split("/")
    return (
        any(map(_is_hidden, parts))
        or parts[-1] in _STRAY_NAMES
        or posixpath.splitext(parts[-1])[1] in _STRAY_TYPES
    )


def read(base: str, folder: str, wanted: Collection[str]) -> Iterator[Block]:
    root = storage.join(base, folder)
    if not storage.is_folder(root):
        raise UserError("no such folder. Paths start from --data-dir, else from the spec's folder.")
    names = [name for name in storage.files_below(root, _is_hidden) if not _is_stray(name)]
    top = posixpath.basename(posixpath.normpath(root))
    cells = (
        [storage.join(folder, name) for name in names],
        [posixpath.basename(posixpath.dirname(name)) or top for name in names],
        [posixpath.basename(name) for name in names],
    )
    columns = {
        name: pa.array(cells[number], pa.large_string())
        for name, number in find_columns(wanted, _COLUMNS).items()
    }
    yield Block(columns, _COLUMNS, np.arange(1, len(names) + 1), "file")
