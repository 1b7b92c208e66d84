"""A split's index: what the loader must know of a row to decide on it without reading it.

Entries are stored in pages of a fixed size, each one TFRecord, so TensorFlow can seek to any
entry and check what it reads. There are two copies, each in storage order within its groups:
one grouped by fold, for plain reading, and one grouped by cell (a combination of classes and
fold), for balancing. The second goes on with the entries of the rare files, grouped likewise.

An entry holds a hash of its record, and a page the stamp that the manifest gives the split. So a
reader can tell, of whatever it reads, whether it belongs to the dataset that it opened.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from tfpipe.plumbing import hashing, ragged
from tfpipe.shards import records

COLUMNS = (
    *("shard", "record", "offset_high", "offset_low", "size", "length", "cell", "row_id"),
    "check",
)
"""All little-endian int32. `record` counts within the shard; `size` includes the framing."""
OFFSET_BITS = 31
MAX_ROWS = 2**31 - 1
PAGE_ROWS = 256
STAMP_BYTES = 8

WINDOW_ROWS, WINDOW_BYTES = 65_536, 128 << 20
"""The most that the loader reads, and mixes, together."""
SPARSE_SHARE = 0.4
"""A class with a smaller share of the rows is read from its second copy, where it has one."""

_ROWS_PER_WRITE = 1024 * PAGE_ROWS


@dataclass(frozen=True)
class Pages:
    """The shape of a split's pages. Format 1 has neither `check` nor a stamp."""

    stamp: bytes

    @property
    def columns(self) -> int:
        return len(COLUMNS) - (not self.stamp)

    @property
    def entry_bytes(self) -> int:
        return PAGE_ROWS * self.columns * 4

    @property
    def framed_bytes(self) -> int:
        return self.entry_bytes + len(self.stamp) + records.FRAME_BYTES

    def write(self, table: np.ndarray, order: np.ndarray) -> Iterator[np.ndarray]:
        """The file's bytes, piece by piece."""
        for start in range(0, len(order), _ROWS_PER_WRITE):
            rows = order[start : start + _ROWS_PER_WRITE]
            count = -(-len(rows) // PAGE_ROWS)
            entries = np.zeros((count * PAGE_ROWS, len(COLUMNS)), "<i4")
            entries[: len(rows)] = table.take(rows, axis=0)
            stamps = np.tile(np.frombuffer(self.stamp, "<i4"), (count, 1))
            pages = np.concatenate([entries.reshape(count, -1), stamps], axis=1)
            bounds = np.arange(count + 1) * pages[0].nbytes
            yield records.frame(ragged.binary(pages.view(np.uint8).ravel(), bounds))

    def read_column(self, content: bytes, name: str, rows: int) -> np.ndarray:
        """Of a whole file, in its order."""
        pages = np.frombuffer(content, np.uint8).reshape(-1, self.framed_bytes)
        entries = pages[:, records.HEADER_BYTES :][:, : self.entry_bytes].view("<i4")
        return entries[:, COLUMNS.index(name) :: self.columns].ravel()[:rows]


def table_of(columns: dict[str, np.ndarray]) -> np.ndarray:
    """`[rows, COLUMNS]`, of columns that have `offset` in one piece."""
    high, low = columns["offset"] >> OFFSET_BITS, columns["offset"] & (1 << OFFSET_BITS) - 1
    columns = columns | {"offset_high": high, "offset_low": low}
    return np.stack([columns[name] for name in COLUMNS], dtype="<i4", casting="unsafe").T.copy()


def file_name(split: str, by_cell: bool) -> str:
    return f"{split}.by-class.index" if by_cell else f"{split}.index"


def checks_of(contents: Sequence[bytes]) -> np.ndarray:
    """The `check` of each record: the low half of its fingerprint."""
    return hashing.fingerprints(contents).astype(np.int32)
