"""Bring each shard's rows together, with work that grows as the data does.

Every shard has rows in every chunk, so reading them there takes shards × chunks opens. Where that
is many, a pass joins the chunks into bundles of about a shard's size, sorted by destination. A
further pass does the same within each of up to 32 ranges of shards, and so on.
"""

import itertools
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from tfpipe.plumbing import parallel, ragged, storage

BUNDLE_BYTES = 128 << 20

_PIECE_BYTES = 4 << 20
_RANGES = 32
# Opens allowed for each file read or written. The first pass saves the most, so it comes soonest.
_OPENS_AT_FIRST, _OPENS_LATER = 8, 32


@dataclass(frozen=True)
class Spots:
    """Where some rows' encoded entries lie in the work folder."""

    work: str
    names: np.ndarray
    file: np.ndarray
    """Each row's, as a place in `names`."""
    start: np.ndarray
    size: np.ndarray

    def take(self, rows: np.ndarray | slice) -> Self:
        is_used = np.bincount(file := self.file[rows]) > 0
        numbers = np.cumsum(is_used, dtype=np.int32) - 1
        names = self.names[: len(is_used)][is_used]
        return type(self)(self.work, names, numbers[file], self.start[rows], self.size[rows])

    def read(self) -> "Entries":
        order = np.argsort(self.file.astype(np.int64) << 40 | self.start)
        groups = np.split(order, np.flatnonzero(np.diff(self.file[order])) + 1)
        places = np.empty_like(order)
        places[order] = np.arange(len(order))
        return Entries(
            pa.concat_arrays(list(storage.at_once(self._read, groups, self.work))), places
        )

    def _read(self, rows: np.ndarray) -> pa.Array:
        """One range of one file. Its gaps are rows that go elsewhere."""
        first = int(self.start[rows[0]])
        starts = self.start[rows] - first
        ends = starts + self.size[rows]
        path = storage.join(self.work, self.names[self.file[rows[0]]])
        with storage.open_file(path, seeks=first > 0) as file:
            if first:
                file.seek(first)
            return ragged.slices(file.read_buffer(int(ends[-1])), starts, ends)

    def pieces(self) -> list[np.ndarray]:
        """The rows' numbers, a few megabytes at a time."""
        return ragged.equal_parts(np.arange(len(self.size)), self.size + 64, _PIECE_BYTES)


@dataclass(frozen=True)
class Entries:
    _as_read: pa.Array
    _places: np.ndarray

    def take(self, rows: np.ndarray) -> pa.Array:
        return self._as_read.take(self._places[rows])


def gather(spots: Spots, bounds: np.ndarray, finished: Collection[str], run: parallel.Run) -> Spots:
    """`spots` are the rows of all shards in turn, and `bounds` says where each shard begins.

    `finished` names the files that an earlier attempt left in the work folder.
    """
    shards = len(bounds) - 1
    ranges = [range(shards)]
    for number in itertools.count():
        opens = sum(len(spots.take(slice(*each)).names) for each in itertools.pairwise(bounds))
        if opens <= (_OPENS_LATER if number else _OPENS_AT_FIRST) * (len(spots.names) + shards):
            break
        bundles = [_bundles(spots, bounds[each.start], bounds[each.stop]) for each in ranges]
        spots = _pass(number, spots, [rows for each in bundles for rows in each], finished, run)
        ranges = [
            part for each, own in zip(ranges, bundles, strict=True) for part in _cut(each, len(own))
        ]
    return spots


def _bundles(spots: Spots, first: int, end: int) -> list[np.ndarray]:
    """These rows, divided so that each file's stay together."""
    file = spots.file[first:end]
    sizes = np.bincount(file, spots.size[first:end] + 64)
    bundle = ((np.cumsum(sizes) - sizes) // BUNDLE_BYTES).astype(np.int32)[file]
    order = ragged.stable_order(bundle)
    return np.split(first + order, np.flatnonzero(np.diff(bundle[order])) + 1)


def _cut(shards: range, bundles: int) -> Iterator[range]:
    count = min(_RANGES, len(shards), -(-bundles // (_OPENS_LATER // 2)))
    cuts = (shards.start + len(shards) * part // count for part in range(count + 1))
    return itertools.starmap(range, itertools.pairwise(cuts))


def _pass(
    number: int, old: Spots, bundles: list[np.ndarray], finished: Collection[str], run: parallel.Run
) -> Spots:
    """It removes the files that it has read, so the work folder holds the data twice at most."""
    names = np.array([f"pass-{number}-{each}.bin" for each in range(len(bundles))])
    new = Spots(old.work, names, np.empty_like(old.file), np.empty_like(old.start), old.size)
    for each, rows in enumerate(bundles):
        new.file[rows], new.start[rows] = each, ragged.offsets_of(old.size[rows])[:-1]
    if (done := f"pass-{number}.done") not in finished:
        named = zip(names, bundles, strict=True)
        list(run(partial(_write, n, old.take(rows)) for n, rows in named if n not in finished))
        storage.write(storage.join(old.work, done), b"")
    storage.remove_files(storage.join(old.work, name) for name in old.names)
    return new


def _write(name: str, spots: Spots) -> None:
    entries = spots.read()
    with storage.create(storage.join(spots.work, name)) as file:
        for rows in spots.pieces():
            file.write(ragged.bytes_of(entries.take(rows))[0])
