"""A spec's sources -> chunks of rows with the columns that its features read."""

import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.converter.inputs import Input, inputs_of
from tfpipe.converter.readers.block import Block, find_columns
from tfpipe.features.base import Feature
from tfpipe.features.cells import Column
from tfpipe.features.files import file_cells, path_in
from tfpipe.features.text import Text
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, suggest
from tfpipe.shards.example import concatenate
from tfpipe.spec.schema import Source, Spec

# `{column}`, or `{column[2]}` for one character of it.
_TEMPLATE_FIELD = re.compile(r"\{([^{}]+?)(?:\[(\d+)\])?\}")
# A chunk of rows that name files ends at whichever comes first.
_FILE_BYTES_PER_CHUNK = 8 << 20
_FILES_PER_CHUNK = 512


@dataclass(frozen=True)
class Chunk:
    split: str
    origin: str
    source: Source
    first: int
    """How many of the split's rows come before this chunk."""
    block: Block
    features: list[Feature]
    """The spec's, less any label that this split lacks."""
    file_stamps: np.ndarray
    """`[rows, 2]`: size and modification time of the files that each row names, summed."""


def first_block(source: Source, base: str, wanted: list[str], holds_text: bool = False) -> Block:
    """Of the source's first file that has rows, with those of `wanted` that it has."""
    for each in inputs_of((source,), base, holds_text):
        with each.named_in_errors():
            for block in blocks_of(each, wanted):
                if len(block.numbers):
                    return block
                if block.unreadable:
                    place = min(block.unreadable)
                    raise UserError(f"{block.unit} {place}: {block.unreadable[place]}")
    raise _no_rows([each.name])


def reads_text_files(features: Iterable[Feature]) -> bool:
    return any(isinstance(each, Text) and each.from_file for each in features)


def _no_rows(names: list[str]) -> UserError:
    others = f", nor have the {len(names) - 1:,} files beside it" * (len(names) > 1)
    return UserError(f"{names[0]}: it is empty, or has no rows below its header{others}.")


def chunks_of(spec: Spec, base: str, catalog: storage.Catalog) -> Iterator[Chunk]:
    for split, sources in spec.splits.items():
        dividers = _dividing_columns(spec) if split == "train" else {}
        needed = [*(name for each in spec.features.values() for name in each.columns), *dividers]
        features: list[Feature] | None = None
        first, names, is_empty = 0, [], True
        for each in inputs_of(sources, base, reads_text_files(spec.features.values())):
            names.append(each.name)
            source = replace(each.source, frame=None, files=(each.name,), folder=())
            with each.named_in_errors():
                for block in blocks_of(each, needed):
                    is_empty = is_empty and not (len(block.numbers) or block.unreadable)
                    if len(block.numbers):
                        features = _features_in(block, spec, split, features)
                        for name in (
                            () if source.train_only else dividers.keys() - block.columns.keys()
                        ):
                            raise _no_column(name, dividers[name], block)
                    for part, stamps in _by_file_size(block, features or [], base, catalog):
                        yield Chunk(split, each.name, source, first, part, features or [], stamps)
                        first += len(part.numbers)
        if is_empty:
            raise _no_rows(names)


def _dividing_columns(spec: Spec) -> dict[str, str]:
    """Each with the option that names it."""
    columns = {part.group_by: "`group_by`" for part in spec.partitions if part.group_by}
    return columns | ({spec.folds.column: "`folds`"} if spec.folds and spec.folds.column else {})


def blocks_of(each: Input, needed: list[str]) -> Iterator[Block]:
    source = each.source
    fields = [name for text in source.derive.values() for name, _ in _TEMPLATE_FIELD.findall(text)]
    wanted, keys = {*needed, *source.rename, *fields}, list(each.partitions)
    in_path = {name: each.partitions[keys[n]] for name, n in find_columns(wanted, keys).items()}
    for block in each.read(wanted):
        rows = len(block.numbers)
        if not (rows or block.unreadable or block.empty):
            continue
        read = {name: pa.repeat(value, rows) for name, value in in_path.items()} | block.columns
        columns = _renamed(read, source)
        for old, new in source.rename.items():
            if old not in read and new not in read and rows:
                raise _no_column(old, "`rename`", block)
        columns |= {name: pa.repeat(value, rows) for name, value in source.constants.items()}
        for name, template in source.derive.items():
            columns[name] = _derive(template, read | columns, block)
        made = {*source.constants, *source.derive}
        yield replace(
            block,
            columns={name: columns[name] for name in needed if name in columns},
            available=[*block.available, *(key for key in keys if key not in block.available)],
            absent={n: rows for n, rows in _renamed(block.absent, source).items() if n not in made},
            class_names={
                n: v for n, v in _renamed(block.class_names, source).items() if n not in made
            },
        )


def _renamed(by_column: dict[str, Any], source: Source) -> dict[str, Any]:
    kept = {name: value for name, value in by_column.items() if name not in source.rename}
    return kept | {new: by_column[old] for old, new in source.rename.items() if old in by_column}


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
    block: Block, spec: Spec, split: str, earlier: list[Feature] | None
) -> list[Feature]:
    """A label may be absent, but only from a whole split other than the one to train on."""
    is_training = split == "train" or len(spec.splits) == 1
    features = []
    for feature in spec.features.values():
        absent = [name for name in feature.columns if name not in block.columns]
        may_lack = feature.may_be_absent and len(absent) == len(feature.columns)
        if absent and (is_training or not may_lack or feature in (earlier or [])):
            if any(absent[0] in (other.header or ()) for other in spec.splits[split]):
                raise UserError(
                    f"it has no column {absent[0]!r}. A split's files are stacked, not read "
                    "side by side. Join them into one table, as `paste A B > train.tsv` does."
                )
            raise _no_column(absent[0], f"feature {feature.name!r}", block)
        if not absent and earlier is not None and feature not in earlier:
            raise UserError(
                f"it has the column {feature.columns[0]!r}, which earlier files of split "
                f"{split!r} lack. Give those the column, with `constants` or `rename`."
            )
        if not absent:
            features.append(feature)
    return features


def _by_file_size(
    block: Block, features: list[Feature], base: str, catalog: storage.Catalog
) -> Iterator[tuple[Block, np.ndarray]]:
    """Rows that name files are small but their work is not, so such blocks are cut again."""
    rows = len(block.numbers)
    stamps = np.zeros((rows, 2), np.int64)
    names = [name for each in features if each.reads_files and rows for name in each.columns]
    if not names:
        yield block, stamps
        return
    for name in names:
        paths = [path_in(cell, base) for cell in file_cells(Column(name, block.columns[name], {}))]
        found = iter(catalog.stamps(list(filter(None, paths))))
        stamps += [(path and next(found)) or (0, 0) for path in paths]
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
