"""The first kind of task: encode one chunk of rows, and leave two files in the work folder.

`N.bin` holds each row's Example entries, in shuffled order, so that any shard's rows from this
chunk lie close together. `N.keys` holds what the layout needs of each row, in source order.
"""

import base64
import json
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.converter.readers.block import Block
from tfpipe.converter.sources import Chunk
from tfpipe.features import keys as row_keys
from tfpipe.features import notation
from tfpipe.features.base import Encoded, Places
from tfpipe.features.cells import MAX_CELL_BYTES, Column, flags
from tfpipe.plumbing import hashing, ragged, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards import example
from tfpipe.spec.schema import Spec

_NO_VOCABULARY_ID = 1 << 22
_CELLS_NOTED = 8


@dataclass(frozen=True)
class Summary:
    """What is known of an encoded chunk without reading its rows."""

    number: int
    split: str
    origin: str
    rows: int
    features: list[str]
    problems: list[tuple[str, str]]
    """Place and reason, for each row that was left out."""
    gaps: list[tuple[int, dict[str, str]]]
    """For each such row, and each empty one: the kept rows before it, and its string features."""
    used_ids: dict[str, str]
    """For each feature of token ids, a bitmap in base 64."""
    is_verbatim: bool
    """Whether the source's own records can serve as the shard's."""
    doubts: dict[str, tuple[list[str], bool]]
    """For a label outside the training data: some distinct cells, and whether all were good."""
    class_names: dict[str, list[str]]
    """For a label, the names that its file gives."""
    styles: dict[str, notation.Styles]
    """By column."""
    unit: str
    has_semicolons: bool

    @classmethod
    def read(cls, work: str, number: int) -> Self:
        return cls(**json.loads(_open_keys(work, number).schema.metadata[b"summary"]))


def keys_name(number: int) -> str:
    return f"{number}.keys"


def entries_name(number: int) -> str:
    return f"{number}.bin"


def _open_keys(work: str, number: int) -> pa.ipc.RecordBatchFileReader:
    return pa.ipc.open_file(storage.read(storage.join(work, keys_name(number))))


def read_keys(work: str, number: int) -> pa.Table:
    return _open_keys(work, number).read_all().replace_schema_metadata()


@dataclass(frozen=True)
class Features:
    """A chunk's, encoded."""

    columns: dict[str, Column]
    encoded: dict[str, Encoded]
    problems: dict[int, str]
    """By row. All of `columns` add to it."""
    doubts: dict[str, tuple[list[str], bool]]

    @classmethod
    def of(cls, chunk: Chunk, places: Places, is_lenient: bool = False) -> Self:
        """With `is_lenient`, a bad label is only noted, since it may be a placeholder."""
        block, problems = chunk.block, dict[int, str]()
        columns = {
            name: Column(
                name,
                cells,
                problems,
                is_text=block.is_text,
                decimal=chunk.source.decimal,
                class_names=block.class_names.get(name, ()),
            )
            for name, cells in block.columns.items()
        }
        encoded, doubts = {}, {}
        for feature in chunk.features if len(block.numbers) else []:
            is_doubted = is_lenient and feature.role == "class"
            noted = {} if is_doubted else problems
            own = [replace(columns[name], problems=noted) for name in feature.columns]
            if feature.role in ("content", "class"):
                _reject_absent(own, block)
            encoded[feature.name] = feature.encode(own, places)
            if is_doubted:
                doubts[feature.name] = _some_cells(own), not noted
        return cls(columns, encoded, problems, doubts)

    @property
    def fields(self) -> dict[str, pa.Array]:
        return {
            name: cells for each in self.encoded.values() for name, cells in each.fields.items()
        }


def encode_chunk(
    number: int,
    chunk: Chunk,
    spec: Spec,
    places: Places,
    work: str,
    in_place: bool,
    is_lenient: bool,
) -> Summary:
    block = chunk.block
    rows = len(block.numbers)
    try:
        features = Features.of(chunk, places, is_lenient)
        columns, encoded, problems = features.columns, features.encoded, features.problems
        keys = _keys(encoded, rows) | _partition_keys(spec, chunk, columns)
    except UserError as error:
        raise UserError(f"{chunk.origin}: {error}") from None
    kept = np.delete(np.arange(rows), list(problems))
    fields = features.fields
    keys["order"] = hashing.scramble(chunk.first + 1 + np.arange(rows), spec.seed)
    table = pa.table(keys).take(kept)

    if not in_place:
        table = _store_entries(storage.join(work, entries_name(number)), fields, table, kept)
    elif block.extents is not None:
        table = table.append_column("start", [block.extents[kept, 0]])
        table = table.append_column("size", [block.extents[kept, 1].astype(np.int32)])
        table = table.append_column("check", [block.extents[kept, 2].astype(np.int32)])
    empty = block.empty | rows_without_values(chunk, list(problems))
    reasons = block.unreadable | {int(block.numbers[row]): why for row, why in problems.items()}
    summary = Summary(
        number=number,
        split=chunk.split,
        origin=chunk.origin,
        rows=len(kept),
        features=list(encoded),
        problems=[
            (f"{block.unit} {place}", reasons[place]) for place in sorted({*reasons} - empty)
        ],
        gaps=_gaps(chunk, columns, list(problems), kept),
        used_ids={
            name: _bitmap(fields[name].values.to_numpy())
            for name in encoded
            if spec.features[name].has_length
        },
        is_verbatim=in_place and not reasons and _is_verbatim(chunk, fields),
        doubts=features.doubts,
        class_names={
            each.name: list(names)
            for each in chunk.features
            if each.role == "class" and (names := block.class_names.get(each.columns[0]))
        },
        styles={
            name: {
                key: (n, int(block.numbers[row]), cell)
                for key, (n, row, cell) in each.styles.items()
            }
            for name, each in columns.items()
        },
        unit=block.unit,
        has_semicolons=block.has_semicolons,
    )
    table = table.replace_schema_metadata({"summary": json.dumps(vars(summary))})
    with (
        storage.create(storage.join(work, keys_name(number))) as file,
        pa.ipc.new_file(file, table.schema) as ipc,
    ):
        ipc.write_table(table)
    return summary


def _reject_absent(columns: list[Column], block: Block) -> None:
    for column in columns:
        for row in np.flatnonzero(
            np.isin(block.numbers, block.absent.get(column.name, []))
        ).tolist():
            column.problems.setdefault(
                row,
                f"it has no key {column.name!r}. Add it, if need be as null, or remove the row.",
            )


def rows_without_values(chunk: Chunk, rejected: list[int]) -> set[int]:
    """Where empty rows are kept, one that a feature cannot take is a gap, not an error."""
    block, rows = chunk.block, rejected if chunk.source.keep_empty_rows else []
    return {
        int(block.numbers[row])
        for row in rows
        if all(cells[row].as_py() in (None, "", b"") for cells in block.columns.values())
    }


def _some_cells(columns: list[Column]) -> list[str]:
    cells = (
        each.list_items()[0].words() if each.holds_lists else each.list_text() for each in columns
    )
    return sorted(
        {word for each in cells for word in each.unique()[:_CELLS_NOTED].to_pylist()} or {""}
    )


def _bitmap(ids: np.ndarray) -> str:
    """Ids beyond any vocabulary, and negative ones, all set the bit `_NO_VOCABULARY_ID`."""
    used = np.bincount(np.minimum(ids.astype(np.uint32), _NO_VOCABULARY_ID)) > 0
    return base64.b64encode(np.packbits(used).tobytes()).decode()


def _keys(encoded: dict[str, Encoded], rows: int) -> dict[str, pa.Array | np.ndarray]:
    keys = {"length": np.zeros(rows, np.int32)}
    for name, each in encoded.items():
        if each.lengths is not None:
            keys["length"] = np.maximum(keys["length"], each.lengths).astype(np.int32)
        if each.choices is not None:
            keys[f"choice:{name}"] = each.choices
        if each.binned is not None:
            keys[f"binned:{name}"] = each.binned
        if each.keys is not None:
            keys[f"key:{name}"] = each.keys
        keys |= {f"tally:{tally}:{name}": marks for tally, marks in each.tallies.items()}
    return keys


def _partition_keys(spec: Spec, chunk: Chunk, columns: dict[str, Column]) -> dict:
    """What divides rows. String features tell apart those that are else alike."""
    if not (spec.partitions and chunk.split == "train" and len(chunk.block.numbers)):
        return {}
    keys = {
        f"key:{feature.name}": row_keys.of_bytes(columns[feature.columns[0]].raw().to_pylist())
        for feature in chunk.features
        if feature.role == "name"
    }
    rows, only_trains = len(chunk.block.numbers), bool(chunk.source.train_only)
    keys["only_trains"] = np.full(rows, only_trains)
    blank = Column("", pa.repeat("", rows), {})
    for name in filter(None, (part.group_by for part in spec.partitions)):
        cells = columns.get(name, blank).words().cast(pa.large_binary()).dictionary_encode()
        named = row_keys.of_bytes(cells.dictionary.to_pylist())[cells.indices.to_numpy()]
        if not only_trains:
            columns[name].reject(named == row_keys.EMPTY, "but `group_by` needs a value.")
        keys[f"group:{name}"] = named
    if spec.folds and spec.folds.column:
        column = blank if only_trains else columns[spec.folds.column]
        keys["given:fold"] = (words := column.words()).dictionary_encode()
        column.reject(
            flags(pc.equal(words, "")), "but `folds` needs a value. Use -1 to only train."
        )
    return keys


def _gaps(
    chunk: Chunk, columns: dict[str, Column], rejected: list[int], kept: np.ndarray
) -> list[tuple[int, dict[str, str]]]:
    block = chunk.block
    dropped = np.setdiff1d(list(block.empty), block.numbers).tolist() if block.empty else []
    strings: dict[int, dict[str, str]] = {place: {} for place in (*block.unreadable, *dropped)}
    for feature in chunk.features if rejected else []:
        cells = columns[feature.columns[0]].raw() if feature.role == "name" else None
        for row in rejected:
            own = strings.setdefault(int(block.numbers[row]), {})
            if cells is not None and len(cell := cells[row].as_py()) <= MAX_CELL_BYTES:
                own[feature.name] = cell.decode(errors="backslashreplace")
    places = sorted(strings)
    before = np.searchsorted(block.numbers[kept], places).tolist()
    return [(rows, strings[place]) for rows, place in zip(before, places, strict=True)]


def _store_entries(
    path: str, fields: dict[str, pa.Array], table: pa.Table, kept: np.ndarray
) -> pa.Table:
    shuffled = np.argsort(table["order"].to_numpy())
    entries = [example.entry(name, cells) for name, cells in fields.items()]
    if not entries:
        entries = [pa.repeat(pa.scalar(b"", pa.large_binary()), int(kept.max(initial=0)) + 1)]
    data, offsets = ragged.bytes_of(example.concatenate(*entries).take(kept[shuffled]))
    storage.write(path, data.data)
    places = np.argsort(shuffled)
    table = table.append_column("start", [offsets[places]])
    return table.append_column("size", [np.diff(offsets)[places].astype(np.int32)])


def _is_verbatim(chunk: Chunk, fields: dict[str, pa.Array]) -> bool:
    block = chunk.block
    if block.extents is None:
        return False
    for name, cells in fields.items():
        if name not in block.columns:
            if len(cells.flatten()) or name in block.available:
                return False
        elif example.entry(name, cells) != example.entry(name, block.columns[name]):
            return False
    return True
