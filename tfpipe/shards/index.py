"""A split's index: what the loader must know of a row to decide on it without reading it.

Entries are stored in pages of a fixed size, each one TFRecord, so TensorFlow can seek to any
entry and check what it reads. There are two copies, each in storage order within its groups:
one grouped by fold, for plain reading, and one grouped by cell (a combination of classes and
fold), for balancing.
"""

from collections.abc import Iterator

import numpy as np

from tfpipe import ragged
from tfpipe.shards import records

COLUMNS = ("shard", "record", "offset_high", "offset_low", "size", "length", "cell", "row_id")
"""All little-endian int32. `record` counts within the shard; `size` includes the framing."""
OFFSET_BITS = 31
MAX_ROWS = 2**31 - 1
PAGE_ROWS = 256
PAGE_BYTES = PAGE_ROWS * len(COLUMNS) * 4 + records.FRAME_BYTES

_ROWS_PER_WRITE = 1024 * PAGE_ROWS


def file_name(split: str, by_cell: bool) -> str:
    return f"{split}.by-class.index" if by_cell else f"{split}.index"


def pages(columns: dict[str, np.ndarray], order: np.ndarray) -> Iterator[np.ndarray]:
    """The file's bytes, piece by piece. `columns` has `offset` in one piece."""
    for start in range(0, len(order), _ROWS_PER_WRITE):
        rows = order[start : start + _ROWS_PER_WRITE]
        picked = {name: values[rows] for name, values in columns.items()}
        picked["offset_high"], picked["offset_low"] = np.divmod(picked["offset"], 1 << OFFSET_BITS)
        count = -(-len(rows) // PAGE_ROWS)
        entries = np.zeros((count * PAGE_ROWS, len(COLUMNS)), "<i4")
        entries[: len(rows)] = np.stack([picked[name] for name in COLUMNS], axis=1)
        bounds = np.arange(count + 1) * (PAGE_BYTES - records.FRAME_BYTES)
        yield records.frame(ragged.binary(entries.view(np.uint8).ravel(), bounds))
