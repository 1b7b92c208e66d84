"""Row keys: a hash of a row's value in the source, by which it is known in any conversion.

An empty value has the key 0. An odd key marks a value that is too long to recur by chance.
"""

import string
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from tfpipe.plumbing import hashing, ragged

EMPTY = 0

# About six words. Shorter texts, such as "Thank you!", recur in any honest sample.
_DISTINCTIVE_BYTES = 32
# Two fine fractions, or ten whole numbers of more than one digit.
_DISTINCTIVE_DIGITS, _FINE_FRACTION_DIGITS = 10, np.uint8(5)
# A value that so many rows hold is a stock phrase, however long.
_COMMON_ROWS, _COMMON_SHARE = 20, 0.002
_CATEGORY_VALUES = 100
_LOWER_CASE = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_SPACES = string.whitespace.encode()


def of_bytes(contents: Sequence[bytes]) -> np.ndarray:
    sizes = np.fromiter(map(len, contents), np.int64, len(contents))
    keys = marked(hashing.fingerprints(contents), sizes >= _DISTINCTIVE_BYTES)
    return np.where(sizes > 0, keys, np.uint64(EMPTY))


def of_text(texts: pa.Array) -> np.ndarray:
    """Blind to ASCII spaces, line ends and letter case, which saving a file again may change."""
    contents = texts.cast(pa.large_binary()).to_pylist()
    return of_bytes([text.translate(_LOWER_CASE, _SPACES) for text in contents])


def of_numbers(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Of rows of `counts` numbers each, whatever their type."""
    offsets = ragged.offsets_of(counts)
    floats = values + np.float64(0)  # Which also turns -0.0 into 0.0.
    keys = of_bytes(ragged.binary(floats.view(np.uint8), offsets * floats.itemsize).to_pylist())
    digits = (np.abs(values) >= 10).view(np.uint8)
    if values.dtype.kind == "f":
        with np.errstate(invalid="ignore", over="ignore"):
            digits = np.maximum(digits, (np.round(values, 2) != values) * _FINE_FRACTION_DIGITS)
    sums = np.add.reduceat(np.append(digits, np.uint8(0)), offsets[:-1], dtype=np.int32)
    return marked(keys, (sums >= _DISTINCTIVE_DIGITS) & (counts > 0))


def joint(columns: Sequence[np.ndarray]) -> np.ndarray:
    """One key for several values. It is empty if all are, and distinctive if any is."""
    keys = columns[0]
    for column in columns[1:]:
        mixed = hashing.scramble(hashing.scramble(keys, 0) + column, 0)
        keys = marked(mixed, is_distinctive(keys | column))
    return keys


def is_distinctive(keys: np.ndarray) -> np.ndarray:
    return (keys & np.uint64(1)).astype(bool)


def is_rare(keys: np.ndarray, counts: np.ndarray, rows: int) -> np.ndarray:
    """Whether a second row with such a key is a copy, not a coincidence."""
    return is_distinctive(keys) & (counts < max(_COMMON_ROWS, _COMMON_SHARE * rows))


def count_distinct(keys: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(np.sort(keys))))


def telling(contents: list[np.ndarray], numbers: list[np.ndarray]) -> list[int]:
    """Which texts and pictures tell rows apart, the best first.

    One with a few values, beside inputs with far more, is only a category.
    """
    if len(contents) + len(numbers) == 1 or not contents:
        return list(range(len(contents)))
    few = min(_CATEGORY_VALUES, count_distinct(joint([*contents, *numbers])) / 10)
    counts = list(map(count_distinct, contents))
    return [int(n) for n in np.argsort(np.negative(counts), kind="stable") if counts[n] >= few]


def marked(keys: np.ndarray, distinctive: np.ndarray) -> np.ndarray:
    return keys & ~np.uint64(1) | distinctive
