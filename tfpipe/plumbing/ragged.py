"""Rows of varying length, as flat NumPy values and as Arrow arrays, without a loop over rows."""

import numpy as np
import pyarrow as pa


def offsets_of(lengths: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """All of `range(start, start + length)`, one after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def lists(values: np.ndarray | pa.Array, lengths: np.ndarray) -> pa.LargeListArray:
    return pa.LargeListArray.from_arrays(offsets_of(lengths), values)


def singles(values: np.ndarray | pa.Array) -> pa.LargeListArray:
    return lists(values, np.ones(len(values), np.int64))


def lengths_of(rows: pa.Array) -> np.ndarray:
    """Of a list array; a null row has none."""
    return rows.value_lengths().fill_null(0).to_numpy().astype(np.int64)


def binary(data: np.ndarray | pa.Buffer, offsets: np.ndarray) -> pa.LargeBinaryArray:
    buffers = [None, pa.py_buffer(np.ascontiguousarray(offsets, np.int64)), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def slices(data: np.ndarray | pa.Buffer, starts: np.ndarray, ends: np.ndarray) -> pa.Array:
    """`data[start:end]` for ranges that ascend and do not overlap."""
    with_gaps = binary(data, np.append(0, np.stack([starts, ends], axis=1)))
    return with_gaps.take(np.arange(1, len(with_gaps), 2))


def bytes_of(rows: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The inverse of `binary`, for a string or binary array. Offsets start at 0."""
    if len(rows) == 0:
        return np.zeros(0, np.uint8), np.zeros(1, np.int64)
    rows = rows.cast(pa.large_binary())
    _, offsets, data = rows.buffers()
    bounds = np.frombuffer(offsets, np.int64)[rows.offset : rows.offset + len(rows) + 1]
    return np.frombuffer(data or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def stable_order(numbers: np.ndarray) -> np.ndarray:
    """Of numbers from 0, in their narrowest type, for which NumPy has a radix sort."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max(initial=0))), kind="stable")


def equal_parts(items: np.ndarray, sizes: np.ndarray, part_size: int) -> list[np.ndarray]:
    starts = offsets_of(sizes)
    count = min(len(items), -(-int(starts[-1]) // part_size))
    cuts = np.unique(np.searchsorted(starts, np.arange(1, count) * starts[-1] // count))
    return np.split(items, cuts[(cuts > 0) & (cuts < len(items))])
