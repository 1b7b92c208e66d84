"""A spec's sources -> the files, folders and DataFrames to read, each with its reader."""

import posixpath
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from urllib.parse import unquote

import pyarrow as pa

from tfpipe.converter.readers import columnar, delimited, folder, objects, tfrecord, workbook
from tfpipe.converter.readers.block import CODECS, Block
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, check_choice, listing
from tfpipe.spec.schema import Source

_READERS: dict[str, Callable[..., Iterator[Block]]] = {
    "csv": partial(delimited.read, delimiter=","),
    "tsv": partial(delimited.read, delimiter="\t"),
    "txt": partial(delimited.read, delimiter="\t", is_prose=True),
    "json": partial(objects.read, has_lines=False),
    "jsonl": partial(objects.read, has_lines=True),
    "parquet": columnar.read_parquet,
    "arrow": columnar.read_arrow,
    "xlsx": workbook.read,
    "tfrecord": tfrecord.read,
}
_ALIASES = {"tab": "tsv", "ndjson": "jsonl", "pq": "parquet", "feather": "arrow", "ipc": "arrow"}
_ALIASES |= {"tfrec": "tfrecord", "tfrecords": "tfrecord"}
_ALIASES |= dict.fromkeys(("xlsm", "xlsb", "xls", "ods"), "xlsx")
# What Spark, pyarrow and Hugging Face datasets save as a folder of parts.
_PART_FORMATS = ("parquet", "arrow")


@dataclass(frozen=True)
class Input:
    """One file, folder or DataFrame."""

    source: Source
    name: str
    file: str | None
    read: Callable[[Collection[str]], Iterator[Block]]
    partitions: dict[str, str] = field(default_factory=dict)
    """Columns that its path gives, as in `label=0/part-0.parquet`."""

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except (UserError, OSError, UnicodeError, pa.ArrowException, zipfile.BadZipFile) as why:
            raise UserError(f"{self.name}: {why}") from None


def inputs_of(sources: tuple[Source, ...], base: str, holds_text: bool = False) -> Iterator[Input]:
    """With `holds_text`, the text files in a folder are its rows."""
    for source in sources:
        if source.frame is not None:
            yield Input(source, "DataFrame", None, partial(columnar.read_frame, source.frame))
        for name in map(storage.as_path, source.folder):
            yield Input(source, name, None, partial(folder.read, base, name, holds_text))
        for pattern in map(storage.as_path, source.files):
            for path in storage.glob(base, pattern) or _parts_or_fail(storage.join(base, pattern)):
                read = partial(_READERS[_format_for(path, source)], path, source)
                name = path.removeprefix(f"{base}/") if base else path
                yield Input(source, name, path, read, _partitions(name))


def format_of(path: str) -> str | None:
    """As far as its name tells."""
    stem, suffix = posixpath.splitext(path.lower())
    suffix = posixpath.splitext(stem)[1] if suffix in CODECS else suffix
    name = re.sub(r"-\d+-of-\d+$", "", suffix[1:])
    return name if name in _READERS else _ALIASES.get(name)


def parts_in(path: str) -> list[str]:
    """The files of a table that is saved as a folder. None if it is no such folder."""
    names = storage.files_below(path, lambda name: name[0] in "._")
    names = [name for name in names if not re.search(r"(^|/)([._]|cache-)", name)]
    parts = [name for name in names if format_of(name) in _PART_FORMATS]
    others = [n for n in names if n not in parts and not n.endswith((".json", ".md"))]
    return [] if others else [storage.join(path, name) for name in parts]


def _parts_or_fail(path: str) -> list[str]:
    if not storage.is_folder(path):
        raise UserError(
            f"{path}: no such file. Paths start from --data-dir, else from the spec's folder."
        )
    if not (parts := parts_in(path)):
        raise UserError(
            f"{path} is a folder. Write `folder:` for pictures, or a glob such as *.csv."
        )
    return parts


def _format_for(path: str, source: Source) -> str:
    if source.format:
        check_choice("format", source.format.lower(), _READERS)
    if not (name := source.format or format_of(path)):
        raise UserError(
            f"{path}: its name does not tell its format. Save it as CSV, or give the source a "
            f"`format`: {listing(_READERS)}."
        )
    return name.lower()


def _partitions(name: str) -> dict[str, str]:
    pairs = (part.split("=", 1) for part in name.split("/")[:-1] if "=" in part)
    return {
        unquote(key): "" if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
        for key, value in pairs
    }
