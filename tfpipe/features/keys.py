"""Row keys: a hash of a row's value in the source, by which it is known in any conversion.

An empty value has the key 0. An odd key marks a value that is too long to recur by chance.
"""

import string
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfpipe import hashing, ragged

EMPTY = 0

# About six words. Shorter texts, such as "Thank you!", recur in any honest sample.
_DISTINCTIVE_BYTES = 32
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = string.whitespace.encode()


def of_bytes(contents: Sequence[bytes]) -> np.ndarray:
    sizes = np.fromiter(map(len, contents), np.int64, len(contents))
    keys = _marked(hashing.fingerprints(contents), sizes >= _DISTINCTIVE_BYTES)
    return np.where(sizes > 0, keys, np.uint64(EMPTY))


def of_text(texts: pa.Array) -> np.ndarray:
    """Blind to ASCII spaces, line ends and letter case, which saving a file again may change."""
    contents = texts.cast(pa.large_binary()).to_pylist()
    return of_bytes([text.translate(_LOWER_CASE, _SPACES) for text in contents])


def of_numbers(values: np.ndarray, counts: np.ndarray, distinctive_from: float) -> np.ndarray:
    """Of rows of `counts` numbers each, whatever their type."""
    places = ragged.ranges(np.ones_like(counts), counts)
    bits = (values.astype(np.float64) + 0.0).view(np.uint64)  # Adding turns -0.0 into 0.0.
    running = np.cumsum(hashing.scramble(bits ^ hashing.scramble(places, 0), 0))
    keys = np.diff(np.append(np.uint64(0), running)[ragged.offsets_of(counts)])
    return _marked(keys, counts >= distinctive_from)


def joint(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One key for several values. It is empty if all are, and distinctive if any is."""
    keys = columns[0]
    for column in columns[1:]:
        mixed = hashing.scramble(hashing.scramble(keys, 0) + column, 0)
        keys = _marked(mixed, is_distinctive(keys | column))
    return keys


def is_distinctive(keys: np.ndarray) -> np.ndarray:
    return (keys & np.uint64(1)).astype(bool)


def _marked(keys: np.ndarray, distinctive: np.ndarray) -> np.ndarray:
    return keys & ~np.uint64(1) | distinctive
