"""What readers yield, and what they share."""

import io
import posixpath
import unicodedata
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing

BLOCK_BYTES = 8 << 20
MAX_ROW_BYTES = 64 << 20
CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zip": None}


@dataclass(frozen=True)
class Block:
    columns: dict[str, pa.Array]
    """Those of the wanted columns that the file has."""
    available: Sequence[str]
    numbers: np.ndarray
    """Each row's place in the file, from 1."""
    unit: str = "row"
    unreadable: dict[int, str] = field(default_factory=dict)
    """Place -> reason, for rows that are not in `columns`."""
    extents: np.ndarray | None = None
    """`[rows, 3]`: the offset, size and check of each record in a plain TFRecord file."""
    empty: frozenset[int] = frozenset()
    """The places of rows without any value. They are in `columns` only if the source keeps them."""
    absent: dict[str, list[int]] = field(default_factory=dict)
    """For a column, the places of the rows that lack its key."""
    class_names: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """For a column of class numbers, the names that its file gives them."""
    is_text: bool = False
    """Whether the file holds nothing but text."""
    has_semicolons: bool = False


def fold_name(name: str) -> str:
    return "_".join(unicodedata.normalize("NFKC", name).casefold().replace("-", " ").split())


def find_columns(wanted: Collection[str], available: Sequence[str]) -> dict[str, int]:
    """Each wanted column's position: by exact name, else as `Comment Text` is `comment_text`."""
    found = {}
    for name in wanted:
        matches = [n for n, each in enumerate(available) if each == name] or [
            n for n, each in enumerate(available) if fold_name(each) == fold_name(name)
        ]
        if len(matches) > 1:
            twins = listing(available[n] for n in matches)
            raise UserError(f"more than one column could be {name!r}: {twins}. Rename one.")
        if matches:
            found[name] = matches[0]
    return found


@contextmanager
def open_text(path: str, encoding: str) -> Iterator[Any]:
    """A stream of the file's text as UTF-8 bytes, decompressed as its name says."""
    suffix = posixpath.splitext(path)[1].lower()
    with ExitStack() as stack:
        stream = stack.enter_context(storage.open_file(path))
        if suffix == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(stream))
            names = [name for name in archive.namelist() if not name.startswith("__MACOSX")]
            if len(names) != 1:
                raise UserError(f"the archive holds {listing(names)}, not one table. Unpack it.")
            stream = pa.PythonFile(stack.enter_context(archive.open(names[0])), "r")
        elif suffix in CODECS:
            stream = pa.CompressedInputStream(stream, CODECS[suffix])
        yield io.BufferedReader(pa.transcoding_input_stream(stream, encoding, "utf-8"))
