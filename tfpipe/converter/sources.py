"""A spec's sources -> chunks of rows with the columns that its features read."""

import math
import posixpath
import re
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe import storage
from tfpipe.converter.readers import columnar, delimited, folder, jsonlines, tfrecord
from tfpipe.converter.readers.block import CODECS, Block
from tfpipe.errors import UserError, check_choice, listing, suggest
from tfpipe.features.base import Feature
from tfpipe.features.cells import Column
from tfpipe.features.classes import Categorical
from tfpipe.features.picture import file_cells, path_in
from tfpipe.shards.example import concatenate
from tfpipe.spec import Source, Spec

_READERS: dict[str, Callable[..., Iterator[Block]]] = {
    "csv": partial(delimited.read, delimiter=","),
    "tsv": partial(delimited.read, delimiter="\t"),
    "jsonl": jsonlines.read,
    "parquet": columnar.read_parquet,
    "tfrecord": tfrecord.read,
}
_ALIASES = {"txt": "tsv", "tab": "tsv", "json": "jsonl", "ndjson": "jsonl", "pq": "parquet"}
_ALIASES |= {"tfrec": "tfrecord", "tfrecords": "tfrecord"}
# `{column}`, or `{column[2]}` for one character of it.
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+?)(?:\[(\d+)\])?\}")
# A chunk of rows that name files ends at whichever comes first.
_FILE_BYTES_PER_CHUNK = 8 << 20
_FILES_PER_CHUNK = 512


@dataclass(frozen=True)
class Input:
    """One file, folder or DataFrame."""

    source: Source
    name: str
    file: str | None
    read: Callable[[Collection[str]], Iterator[Block]]


@dataclass(frozen=True)
class Chunk:
    split: str
    origin: str
    first: int
    """How many of the split's rows come before this chunk."""
    block: Block
    features: list[Feature]
    """The spec's, less any label that this split lacks."""
    file_stamps: np.ndarray
    """`[rows, 2]`: size and modification time of the files that each row names, summed."""


def inputs_of(sources: tuple[Source, ...], base: str) -> Iterator[Input]:
    for source in sources:
        if source.frame is not None:
            yield Input(source, "DataFrame", None, partial(columnar.read_frame, source.frame))
        for name in map(storage.as_path, source.folder):
            yield Input(source, name, None, partial(folder.read, base, name))
        for pattern in map(storage.as_path, source.files):
            paths = storage.glob(base, pattern)
            if not paths:
                path = storage.join(base, pattern)
                raise UserError(
                    f"{path} is a folder. Write `folder:` for pictures, or a glob such as *.csv."
                    if storage.is_folder(path)
                    else f"{path}: no such file. "
                    "Paths start from --data-dir, else from the spec's folder."
                )
            for path in paths:
                read = partial(_READERS[_format_of(path, source)], path, source)
                yield Input(source, path.removeprefix(f"{base}/") if base else path, path, read)


def available_columns(source: Source, base: str, wanted: list[str]) -> list[str]:
    """Those of `wanted` that the source's first file has."""
    each = next(inputs_of((source,), base))
    with _naming(each):
        return list(next(_blocks(each, wanted)).columns)


@contextmanager
def _naming(each: Input) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError, UnicodeError, pa.ArrowException, zipfile.BadZipFile) as why:
        raise UserError(f"{each.name}: {why}") from None


def _format_of(path: str, source: Source) -> str:
    if source.format:
        check_choice("format", source.format.lower(), _READERS)
        return source.format.lower()
    stem, suffix = posixpath.splitext(path.lower())
    suffix = posixpath.splitext(stem)[1] if suffix in CODECS else suffix
    name = re.sub(r"-\d+-of-\d+$", "", suffix[1:])
    name = _ALIASES.get(name, name)
    if name not in _READERS:
        raise UserError(
            f"{path}: its name does not tell its format. Save it as CSV, or give the source a "
            f"`format`: {listing(_READERS)}."
        )
    return name


def chunks_of(spec: Spec, base: str) -> Iterator[Chunk]:
    for split, sources in spec.splits.items():
        groups = [part.group_by for part in spec.partitions if part.group_by and split == "train"]
        needed = [*(name for each in spec.features.values() for name in each.columns), *groups]
        features: list[Feature] | None = None
        first = 0
        for each in inputs_of(sources, base):
            with _naming(each):
                for block in _blocks(each, needed):
                    if len(block.numbers):
                        features = _features_in(block, spec, split, features, groups)
                    for part, stamps in _by_file_size(block, features or [], base):
                        yield Chunk(split, each.name, first, part, features or [], stamps)
                        first += len(part.numbers)


def _blocks(each: Input, needed: list[str]) -> Iterator[Block]:
    source = each.source
    fields = [name for text in source.derive.values() for name, _ in _TEMPLATE_FIELD.findall(text)]
    is_empty = True
    for block in each.read({*needed, *source.rename, *fields}):
        rows = len(block.numbers)
        if not (rows or block.unreadable or block.empty):
            continue
        is_empty = is_empty and not (rows or block.unreadable)
        columns = {
            name: cells for name, cells in block.columns.items() if name not in source.rename
        }
        for old, new in source.rename.items():
            if old in block.columns:
                columns[new] = block.columns[old]
            elif new not in block.columns and rows:
                raise _no_column(old, "`rename`", block)
        columns |= {name: pa.repeat(value, rows) for name, value in source.constants.items()}
        for name, template in source.derive.items():
            columns[name] = _derive(template, {**block.columns, **columns}, block)
        yield replace(block, columns={name: columns[name] for name in needed if name in columns})
    if is_empty:
        raise UserError("it has no rows.")


def _derive(template: str, columns: dict[str, pa.Array], block: Block) -> pa.Array:
    rows = len(block.numbers)
    start, *rest = _TEMPLATE_FIELD.split(template if rows else "")
    parts = [pa.repeat(pa.scalar(start.encode(), pa.large_binary()), rows)]
    for name, place, text in zip(rest[::3], rest[1::3], rest[2::3], strict=True):
        if name not in columns:
            raise _no_column(name, "`derive`", block)
        cells = Column(name, columns[name], {}).raw()
        if place:
            cut = pc.utf8_slice_codeunits(cells.cast(pa.large_string()), int(place), int(place) + 1)
            cells = cut.cast(cells.type)
        parts += [cells, text.encode()]
    return concatenate(*parts)


def _no_column(name: str, reader: str, block: Block) -> UserError:
    return UserError(
        f"there is no column {name!r}, which {reader} needs. {suggest(name, block.available)} "
        "Use `column` or `rename` for another name, and `header` if the file has none."
    )


def _features_in(
    block: Block, spec: Spec, split: str, earlier: list[Feature] | None, groups: list[str]
) -> list[Feature]:
    """A label may be absent, but only from a whole split other than the one to train on."""
    is_training = split == "train" or len(spec.splits) == 1
    features = []
    for feature in spec.features.values():
        absent = [name for name in feature.columns if name not in block.columns]
        may_lack = isinstance(feature, Categorical) and len(absent) == len(feature.columns)
        if absent and (is_training or not may_lack or feature in (earlier or [])):
            raise _no_column(absent[0], f"feature {feature.name!r}", block)
        if not absent and earlier is not None and feature not in earlier:
            raise UserError(
                f"it has the column {feature.columns[0]!r}, which earlier files of split "
                f"{split!r} lack. Give those the column, with `constants` or `rename`."
            )
        if not absent:
            features.append(feature)
    for name in groups:
        if name not in block.columns:
            raise _no_column(name, "`group_by`", block)
    return features


def _by_file_size(
    block: Block, features: list[Feature], base: str
) -> Iterator[tuple[Block, np.ndarray]]:
    """Rows that name files are small but their work is not, so such blocks are cut again."""
    rows = len(block.numbers)
    stamps = np.zeros((rows, 2), np.int64)
    names = [feature.columns[0] for feature in features if feature.reads_files and rows]
    if not names:
        yield block, stamps
        return
    for name in names:
        for row, cell in enumerate(file_cells(Column(name, block.columns[name], {}))):
            if (path := path_in(cell, base)) and (info := storage.info(path)).is_file:
                stamps[row] += info.size, info.mtime_ns or 0
    load = np.maximum(stamps[:, 0], _FILE_BYTES_PER_CHUNK // _FILES_PER_CHUNK)
    cuts = np.flatnonzero(np.diff((np.cumsum(load) - load) // _FILE_BYTES_PER_CHUNK)) + 1
    # A row that is left out goes with the part that holds the row before it.
    bounds = [0, *block.numbers[cuts].tolist(), math.inf]
    for part, (low, high) in zip(np.split(np.arange(rows), cuts), pairwise(bounds), strict=True):
        piece = replace(
            block,
            columns={name: cells.take(part) for name, cells in block.columns.items()},
            numbers=block.numbers[part],
            unreadable={n: why for n, why in block.unreadable.items() if low <= n < high},
            extents=None if block.extents is None else block.extents[part],
            empty=frozenset(n for n in block.empty if low <= n < high),
        )
        yield piece, stamps[part]
