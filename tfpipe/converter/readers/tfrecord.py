"""TFRecords of `tf.train.Example`, plain or gzipped. Every column is a column of lists."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from tfpipe import ragged
from tfpipe.converter.readers.block import BLOCK_BYTES, Block
from tfpipe.errors import UserError
from tfpipe.shards import example, records
from tfpipe.spec import Source

_LIST_TYPES = {bytes: pa.large_binary(), float: pa.float32(), int: pa.int64()}


def read(path: str, source: Source, wanted: Collection[str] | None) -> Iterator[Block]:
    """`wanted=None` reads every feature."""
    is_plain = not records.is_gzipped(path)
    available: dict[str, None] = {}
    count = offset = 0
    for group in _groups(path):
        rows, unreadable = [], {}
        for number, record in enumerate(group, count + 1):
            try:
                rows.append(example.parse(record))
            except ValueError as error:
                unreadable[number] = f"it {error}."
        for row in rows:
            available.update(dict.fromkeys(row))
        sizes = np.array(list(map(len, group))) + records.FRAME_BYTES
        extents = np.stack([offset + ragged.offsets_of(sizes)[:-1], sizes], axis=1)
        kept = np.delete(np.arange(len(group)), np.array(list(unreadable), int) - count - 1)
        columns = {n: _column(n, rows) for n in available if wanted is None or n in wanted}
        yield Block(
            columns,
            list(available),
            count + 1 + kept,
            "record",
            unreadable,
            extents[kept] if is_plain else None,
        )
        count, offset = count + len(group), offset + int(sizes.sum())


def _groups(path: str) -> Iterator[list[bytes]]:
    group, size = [], 0
    try:
        for record in records.read_records(path):
            group.append(record)
            size += len(record) + records.FRAME_BYTES
            if size >= BLOCK_BYTES // 2:  # Parsed into Python objects, records grow manyfold.
                yield group
                group, size = [], 0
    except records.Damaged as error:
        raise UserError(f"the file {error}.") from None
    if group:
        yield group


def _column(name: str, rows: list[dict[str, list]]) -> pa.Array:
    cells = [row.get(name, []) for row in rows]
    kinds = {type(cell[0]) for cell in cells if cell}
    if len(kinds) > 1:
        raise UserError(f"feature {name!r} has one type in some records and another in others.")
    return pa.array(cells, pa.large_list(_LIST_TYPES[kinds.pop()] if kinds else pa.null()))
