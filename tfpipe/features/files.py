"""Cells that name files."""

import base64
import os
import re
from collections.abc import Callable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.features.cells import Column
from tfpipe.plumbing import storage

MAX_FILE_BYTES = 512 << 20

_MAX_PATH_BYTES = 4096
_PATH = re.compile(r"[\w ./\\-]{1,200}(\.\w{1,5}|[/\\][\w-]{1,50})", re.ASCII)
_NO_PATH = re.compile(rb"[\x00-\x08\x0e-\x1f]")
_BASE_64 = re.compile(
    rb"(?:data:[\w/+.-]*;base64,|(?=iVBORw0K|/9j/|UklGR|R0lGOD))([\w+/\s]{40,}=*)"
)


class Unusable(Exception):
    """A file that cannot be stored; the message continues "which ..."."""


def path_in(cell: bytes, data: str) -> str | None:
    """The file that a cell names, or None if it names none."""
    if len(cell) > _MAX_PATH_BYTES or _NO_PATH.search(cell) or _BASE_64.fullmatch(cell):
        return None
    name = cell.decode(errors="replace").strip().replace("\\", "/")
    return (
        None
        if name.startswith(("http://", "https://")) or "\ufffd" in name
        else storage.join(data, name)
    )


def is_content(cell: str) -> bool:
    """Whether it is a picture, written in base 64."""
    return bool(_BASE_64.fullmatch(cell.encode(errors="replace")))


def names_files(cells: list[str], data: str) -> bool:
    """Whether every cell is the path of a file. Prose is not looked up."""
    return all(map(_PATH.fullmatch, cells)) and all(
        storage.info(storage.join(data, cell.replace("\\", "/"))).is_file for cell in cells
    )


def file_cells(column: Column) -> list[bytes]:
    cells = column.cells
    if pa.types.is_struct(cells.type) and "bytes" in cells.type.names:
        # How Hugging Face datasets store a file: its content, or else its path.
        fields = [pc.struct_field(cells, n) for n in ("bytes", "path") if n in cells.type.names]
        cells = pc.coalesce(*(each.cast(pa.large_binary()) for each in fields))
    return Column(column.name, cells, column.problems).raw().to_pylist()


def read_each[T](column: Column, data: str, use: Callable[[bytes], T], blank: T) -> Iterator[T]:
    """What `use` makes of each cell's file. A row that is rejected gets `blank`."""
    cells = file_cells(column)

    def fetch(cell: bytes) -> bytes | Unusable:
        try:
            return _content(cell, data)
        except Unusable as reason:
            return reason

    place = (cells and path_in(cells[0], data)) or data
    for row, content in enumerate(storage.at_once(fetch, cells, place)):
        try:
            if isinstance(content, Unusable):
                raise content
            yield use(content)
        except Unusable as reason:
            shown = _MAX_PATH_BYTES if path_in(cells[row], data) else 60
            column.reject([row], f"which {reason}.", shown)
            yield blank


def _content(cell: bytes, data: str) -> bytes:
    path = path_in(cell, data)
    if path is None:
        if cell.lstrip().startswith((b"http://", b"https://")):
            raise Unusable("is a web address. Download the files, and name those")
        if encoded := _BASE_64.fullmatch(cell):
            try:
                return base64.b64decode(encoded[1] + b"==")
            except ValueError:
                raise Unusable("is base 64 that is cut short") from None
        return cell
    missing = Unusable(f"names no file (looked for {path!r})")
    if not (storage.is_remote(path) or os.path.isfile(path)):
        if os.path.islink(path):
            raise Unusable(f"is a link to {os.readlink(path)!r}, where there is no file")
        raise missing
    try:
        content = storage.read(path, MAX_FILE_BYTES)
    except FileNotFoundError:
        raise missing from None
    if len(content) > MAX_FILE_BYTES:
        raise Unusable(f"is over the limit of {MAX_FILE_BYTES >> 20} MB for one file")
    return content
