"""Parquet files and pandas DataFrames, whose columns keep their types."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe import storage
from tfpipe.converter.readers.block import BLOCK_BYTES, Block, find_columns
from tfpipe.errors import UserError
from tfpipe.spec import Source

_MAX_BLOCK_ROWS = 65_536


def _block_rows(rows: int, size: int) -> int:
    return max(1, min(_MAX_BLOCK_ROWS, BLOCK_BYTES * rows // max(size, 1)))


def _plain(cells: pa.Array) -> pa.Array:
    return cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells


def read_parquet(path: str, source: Source, wanted: Collection[str]) -> Iterator[Block]:
    from pyarrow import parquet

    with storage.open_file(path) as stream:
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        available = file.schema_arrow.names
        names = {name: available[n] for name, n in find_columns(wanted, available).items()}
        size = sum(file.metadata.row_group(n).total_byte_size for n in range(file.num_row_groups))
        rows = 0
        for batch in file.iter_batches(
            _block_rows(file.metadata.num_rows, size), columns=sorted(set(names.values()))
        ):
            columns = {name: _plain(batch[stored]) for name, stored in names.items()}
            yield Block(columns, available, rows + 1 + np.arange(len(batch)))
            rows += len(batch)


def read_frame(frame: Any, wanted: Collection[str]) -> Iterator[Block]:
    if any(name and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    available = [str(name) for name in frame.columns]
    positions = find_columns(wanted, available)
    sample = frame.iloc[:: max(1, len(frame) // 1000), list(positions.values())]
    step = _block_rows(len(sample), int(sample.memory_usage(deep=True).sum()))
    for start in range(0, len(frame), step):
        part = frame.iloc[start : start + step]
        columns = {name: _from_series(part.iloc[:, number]) for name, number in positions.items()}
        yield Block(columns, available, start + 1 + np.arange(len(part)))


def _from_series(series: Any) -> pa.Array:
    if series.dtype == object:
        series = series.map(lambda cell: cell.ravel() if isinstance(cell, np.ndarray) else cell)
    try:
        cells = pa.array(series, from_pandas=True)
    except pa.ArrowException:
        if series.map(np.isscalar, na_action="ignore").all():  # Such as 1 beside "one".
            return pa.array(series.map(str, na_action="ignore"), from_pandas=True)
        raise UserError(f"column {series.name!r} holds objects that no feature kind can.") from None
    # A copy, so that the cells do not carry the whole frame to a worker.
    return _plain(pa.concat_arrays(getattr(cells, "chunks", [cells])))
