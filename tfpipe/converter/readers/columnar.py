"""Parquet and Arrow files, and pandas DataFrames, whose columns keep their types."""

import json
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.converter.readers.block import BLOCK_BYTES, Block, find_columns
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError
from tfpipe.spec.schema import Source

_MAX_BLOCK_ROWS = 65_536


def _block_rows(rows: int, size: int) -> int:
    return max(1, min(_MAX_BLOCK_ROWS, BLOCK_BYTES * rows // max(size, 1)))


def _plain(cells: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A copy, so that the cells do not carry their whole table to a worker."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.cast(cells.type.value_type)
    cells = pa.concat_arrays(getattr(cells, "chunks", [cells]))
    return cells.storage if isinstance(cells, pa.ExtensionArray) else cells


def _paths(fields: Iterable[pa.Field], above: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    for field in fields:
        yield (path := (*above, field.name))
        if pa.types.is_struct(field.type):
            yield from _paths(field.type, path)


class _Picker:
    """The wanted columns of a schema, where `meta.label` is a field of the struct `meta`."""

    def __init__(self, schema: pa.Schema, wanted: Collection[str]) -> None:
        paths = list(_paths(schema))
        self._available = list(map(".".join, paths))
        self._paths = {name: paths[n] for name, n in find_columns(wanted, self._available).items()}
        self.needed = sorted({path[0] for path in self._paths.values()})
        known = _class_names(schema)
        self._names = {name: known[p[0]] for name, p in self._paths.items() if p[0] in known}

    def blocks(self, parts: Iterable[pa.RecordBatch | pa.Table]) -> Iterator[Block]:
        rows = 0
        for part in parts:
            columns = {
                name: _plain(pc.struct_field(part[top], inner) if inner else part[top])
                for name, (top, *inner) in self._paths.items()
            }
            numbers = rows + 1 + np.arange(len(part))
            yield Block(columns, self._available, numbers, class_names=self._names)
            rows += len(part)


def _class_names(schema: pa.Schema) -> dict[str, tuple[str, ...]]:
    """Of Hugging Face datasets' ClassLabel columns, and of lists of those."""
    found = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for name, described in json.loads(schema.metadata[b"huggingface"])["info"][
            "features"
        ].items():
            inner = (
                described[0] if isinstance(described, list) else described.get("feature", described)
            )
            if isinstance(inner, dict) and inner.get("_type") == "ClassLabel":
                found[name] = tuple(map(str, inner["names"]))
    return found


def read_parquet(path: str, source: Source, wanted: Collection[str]) -> Iterator[Block]:
    from pyarrow import parquet

    with storage.open_file(path) as stream:
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        picker = _Picker(file.schema_arrow, wanted)
        size = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
        rows = _block_rows(file.metadata.num_rows, size)
        yield from picker.blocks(file.iter_batches(rows, columns=picker.needed))


def read_arrow(path: str, source: Source, wanted: Collection[str]) -> Iterator[Block]:
    """Feather, or the stream that Hugging Face datasets save."""
    with storage.open_file(path) as stream:
        is_feather = stream.read(6) == b"ARROW1"
        stream.seek(0)
        if is_feather:
            reader = pa.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(stream)
        picker = _Picker(reader.schema, wanted)
        yield from picker.blocks(_in_blocks(batch.select(picker.needed) for batch in batches))


def _in_blocks(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Writers make batches of any size, from one row to the whole file."""
    held: list[pa.RecordBatch] = []
    size = 0
    for batch in batches:
        step = _block_rows(len(batch), batch.nbytes)
        for start in range(0, len(batch), step):
            held.append(batch.slice(start, step))
            if (size := size + held[-1].nbytes) >= BLOCK_BYTES // 2:
                yield pa.Table.from_batches(held)
                held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)


def read_frame(frame: Any, wanted: Collection[str]) -> Iterator[Block]:
    frame = _with_named_index(frame)
    available = [str(name) for name in frame.columns]
    positions = find_columns(wanted, available)
    outer = {name: name.partition(".")[0] for name in wanted if name not in positions}
    tops = find_columns(outer.values(), available)
    nested = {name: tops[top] for name, top in outer.items() if top in tops}
    sample = frame.iloc[:: max(1, len(frame) // 1000), [*positions.values(), *nested.values()]]
    step = _block_rows(len(sample), int(sample.memory_usage(deep=True).sum()))
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        columns = {name: _from_series(part.iloc[:, number]) for name, number in positions.items()}
        for name, number in nested.items():
            table = pa.table({available[number]: _from_series(part.iloc[:, number])})
            columns |= next(_Picker(table.schema, [name]).blocks([table])).columns
        yield Block(columns, available, start + 1 + np.arange(len(part)))


def _from_series(series: Any) -> pa.Array:
    if series.dtype == object:
        series = series.map(lambda cell: cell.ravel() if isinstance(cell, np.ndarray) else cell)
    try:
        return _plain(pa.array(series, from_pandas=True))
    except pa.ArrowException:
        if series.map(np.isscalar, na_action="ignore").all():  # Such as 1 beside "one".
            return pa.array(series.map(str, na_action="ignore"), from_pandas=True)
        raise UserError(f"column {series.name!r} holds objects that no feature kind can.") from None


def write_frame(frame: Any, file: Any) -> None:
    """As Parquet, without the columns that no feature kind can hold."""
    from pyarrow import parquet

    frame, columns = _with_named_index(frame), {}
    for number, name in enumerate(frame.columns):
        with suppress(UserError):
            columns[str(name)] = _from_series(frame.iloc[:, number])
    parquet.write_table(pa.table(columns), file)


def _with_named_index(frame: Any) -> Any:
    is_named = any(name and name not in frame.columns for name in frame.index.names)
    return frame.reset_index() if is_named else frame
