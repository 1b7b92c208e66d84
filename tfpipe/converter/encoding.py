"""The first kind of task: encode one chunk of rows, and leave two files in the work folder.

`N.bin` holds each row's Example entries, in shuffled order, so that any shard's rows from this
chunk are one range of it. `N.keys` holds what the layout needs of each row, in source order.
"""

import base64
import json
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa

from tfpipe import ragged, storage
from tfpipe.converter.sources import Chunk
from tfpipe.errors import UserError
from tfpipe.features.base import Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.tokens import Sequence
from tfpipe.shards import example
from tfpipe.spec import Spec

_NO_VOCABULARY_ID = 1 << 22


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
    used_ids: dict[str, str]
    """For each feature of token ids, a bitmap in base 64."""
    is_verbatim: bool
    """Whether the source's own records can serve as the shard's."""

    @classmethod
    def read(cls, work: str, number: int) -> Self:
        with storage.open_file(keys_path(work, number)) as file:
            return cls(**json.loads(pa.ipc.open_file(file).schema.metadata[b"summary"]))


def keys_path(work: str, number: int) -> str:
    return storage.join(work, f"{number}.keys")


def entries_path(work: str, number: int) -> str:
    return storage.join(work, f"{number}.bin")


def read_keys(work: str, number: int) -> pa.Table:
    with storage.open_file(keys_path(work, number)) as file:
        return pa.ipc.open_file(file).read_all().replace_schema_metadata()


def scramble(numbers: np.ndarray, seed: int) -> np.ndarray:
    """SplitMix64. Unlike NumPy's generators, it will give the same bytes in every version."""
    state = (numbers.astype(np.uint64) + np.uint64((seed << 40) % 2**64)) * 0x9E3779B97F4A7C15
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB
    return state ^ (state >> 31)


def encode_chunk(
    number: int, chunk: Chunk, spec: Spec, places: Places, work: str, in_place: bool
) -> Summary:
    block = chunk.block
    rows = len(block.numbers)
    problems: dict[int, str] = {}
    columns = {name: Column(name, cells, problems) for name, cells in block.columns.items()}
    try:
        encoded = {
            feature.name: feature.encode([columns[name] for name in feature.columns], places)
            for feature in (chunk.features if rows else [])
        }
        keys = _keys(encoded, rows) | _groups(spec, chunk, columns)
    except UserError as error:
        raise UserError(f"{chunk.origin}: {error}") from None
    kept = np.delete(np.arange(rows), list(problems))
    fields = {name: cells for each in encoded.values() for name, cells in each.fields.items()}
    keys["order"] = scramble(chunk.first + 1 + np.arange(rows), spec.seed)
    table = pa.table(keys).take(kept)

    if not in_place:
        table = _store_entries(entries_path(work, number), fields, table, kept)
    elif block.extents is not None:
        table = table.append_column("start", [block.extents[kept, 0]])
        table = table.append_column("size", [block.extents[kept, 1].astype(np.int32)])
    reasons = block.unreadable | {int(block.numbers[row]): why for row, why in problems.items()}
    summary = Summary(
        number=number,
        split=chunk.split,
        origin=chunk.origin,
        rows=len(kept),
        features=list(encoded),
        problems=[(f"{block.unit} {place}", reasons[place]) for place in sorted(reasons)],
        used_ids={
            name: _bitmap(fields[name].values.to_numpy())
            for name in encoded
            if isinstance(spec.features[name], Sequence)
        },
        is_verbatim=in_place and not reasons and _is_verbatim(chunk, fields),
    )
    table = table.replace_schema_metadata({"summary": json.dumps(vars(summary))})
    with (
        storage.create(keys_path(work, number)) as file,
        pa.ipc.new_file(file, table.schema) as ipc,
    ):
        ipc.write_table(table)
    return summary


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
        keys |= {f"tally:{tally}:{name}": marks for tally, marks in each.tallies.items()}
    return keys


def _groups(spec: Spec, chunk: Chunk, columns: dict[str, Column]) -> dict[str, pa.Array]:
    groups = {}
    for name in (part.group_by for part in spec.partitions):
        if name in columns and chunk.split == "train":
            groups[f"group:{name}"] = cells = columns[name].words().dictionary_encode()
            empty = cells.dictionary.index("").as_py()
            columns[name].reject(cells.indices.to_numpy() == empty, "but `group_by` needs a value.")
    return groups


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
