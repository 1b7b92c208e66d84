"""A folder tree as a table: a row for each file."""

import posixpath
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from tfpipe.converter.readers.block import Block, find_columns
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing

SPLIT_FOLDERS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
TEXT_TYPES = {".txt", ".text", ".md", ".html", ".htm", ".xml", ".eml", ".log", ".py"}

# What systems and people leave beside the data. Any other file is a row, and fails if unreadable.
_STRAY_NAMES = {"dicomdir", "license", "licence", "readme", "icon\r"}
_STRAY_TYPES = {".aae", ".csv", ".db", ".ini", ".ipynb", ".json", ".jsonl", ".pdf", ".tsv"}
_STRAY_TYPES |= {".xlsx", ".xmp", ".yaml", ".yml", ".zip"}
_COLUMNS = ("path", "folder", "parent", "name")


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name.lower() == "__macosx"


def _is_stray(relative: str, holds_text: bool) -> bool:
    *above, name = relative.lower().split("/")
    stem, suffix = posixpath.splitext(name)
    if suffix in TEXT_TYPES:
        return not holds_text or stem in _STRAY_NAMES or any(map(_is_hidden, [*above, name]))
    return name in _STRAY_NAMES or suffix in _STRAY_TYPES or any(map(_is_hidden, [*above, name]))


def data_files(root: str, holds_text: bool) -> list[str]:
    names = [
        name for name in storage.files_below(root, _is_hidden) if not _is_stray(name, holds_text)
    ]
    # Text that lies beside the class folders is about them.
    return ([name for name in names if "/" in name] or names) if holds_text else names


def read(base: str, folder: str, holds_text: bool, wanted: Collection[str]) -> Iterator[Block]:
    root = storage.join(base, folder)
    if not storage.is_folder(root):
        raise UserError("no such folder. Paths start from --data-dir, else from the spec's folder.")
    if not (names := data_files(root, holds_text)):
        raise UserError("it has no rows: no file in it is of the kind that the features read.")
    own = posixpath.basename(posixpath.normpath(root))
    parts = [name.split("/") if "/" in name else [own, name] for name in names]
    cells = (
        [storage.join(folder, name) for name in names],
        *([each[place] for each in parts] for place in (0, -2, -1)),
    )
    positions = find_columns(wanted, _COLUMNS)
    tops = {top.lower() for top in cells[1]}
    if 1 in positions.values() and tops <= SPLIT_FOLDERS.keys() and max(map(len, parts)) > 2:
        raise UserError(
            f"its folders {listing(sorted(tops))} are splits, not classes. Give each split its own "
            "`folder`, or read the column `parent`."
        )
    columns = {name: pa.array(cells[n], pa.large_string()) for name, n in positions.items()}
    yield Block(columns, _COLUMNS, np.arange(1, len(names) + 1), "file")
