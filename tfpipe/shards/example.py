"""`tf.train.Example` on the wire, written a column at a time."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.plumbing import ragged

# The tag of a length-delimited field, by field number.
_TAGS = {1: b"\x0a", 2: b"\x12", 3: b"\x1a"}
BYTES_LIST, FLOAT_LIST, INT64_LIST = 1, 2, 3


def concatenate(*parts: pa.Array | bytes) -> pa.LargeBinaryArray:
    """Row by row; plain bytes go into every row."""
    typed = [pa.scalar(p, pa.large_binary()) if isinstance(p, bytes) else p for p in (*parts, b"")]
    return pc.binary_join_element_wise(*typed)


def _varints(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of all values, and where each value's begin."""
    values = values.astype(np.uint64) if values.min(initial=0) < 0 else values
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    digits = np.empty((len(values), width), np.uint8)
    used = np.ones((len(values), width), bool)
    sizes = np.ones(len(values), np.uint8)
    for place in range(width):
        continues = values > 0x7F
        digits[:, place] = values.astype(np.uint8) | (continues.view(np.uint8) << 7)
        if place + 1 < width:
            used[:, place + 1] = continues
            sizes += continues
            values = values >> 7
    return np.compress(used.ravel(), digits.ravel()), ragged.offsets_of(sizes)


def _delimited(number: int, parts: list) -> list:
    """`parts` as one field. They are joined once, at the end, to copy large values only once."""
    sizes = sum(
        len(part) if isinstance(part, bytes) else pc.binary_length(part).to_numpy()
        for part in parts
    )
    return [_TAGS[number], ragged.binary(*_varints(np.asarray(sizes))), *parts]


def entry(name: str, rows: pa.LargeListArray) -> pa.LargeBinaryArray:
    """Each row's entry in the feature map. A row without values gets none."""
    values, lengths = rows.flatten(), ragged.lengths_of(rows)
    bounds = ragged.offsets_of(lengths)
    if pa.types.is_integer(values.type):
        data, starts = _varints(values.to_numpy())
        kind, content = INT64_LIST, ragged.binary(data, starts[bounds])
    elif pa.types.is_floating(values.type):
        data = values.to_numpy().astype("<f4").view(np.uint8)
        kind, content = FLOAT_LIST, ragged.binary(data, 4 * bounds)
    else:  # At most one value a row.
        data, starts = ragged.bytes_of(values)
        kind, content = BYTES_LIST, ragged.binary(data, starts[bounds])
    key = name.encode()
    key = _TAGS[1] + _varints(np.array([len(key)]))[0].tobytes() + key
    feature = _delimited(kind, _delimited(1, [content]))
    entries = concatenate(*_delimited(1, [key, *_delimited(2, feature)]))
    if lengths.all():
        return entries
    return pc.if_else(lengths > 0, entries, pa.scalar(b"", entries.type))


def examples(*entries: pa.Array) -> pa.LargeBinaryArray:
    return concatenate(*_delimited(1, list(entries)))


def example_sizes(entry_sizes: np.ndarray) -> np.ndarray:
    return 1 + np.diff(_varints(entry_sizes)[1]) + entry_sizes
