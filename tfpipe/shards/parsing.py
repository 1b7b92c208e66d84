"""Serialized `tf.train.Example`s -> a column of lists for each feature.

All records are walked in step, a field at a time, so that no Python runs for each row.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.example import BYTES_LIST, FLOAT_LIST, INT64_LIST

_VARINT, _FIXED_64, _DELIMITED, _FIXED_32 = 0, 1, 2, 5
_LONGEST_VARINT = 10
_FEATURE_LISTS = 2


@dataclass(frozen=True)
class _Fields:
    """In the order of their bytes. `parent` is a place among the fields of the level above."""

    row: np.ndarray
    parent: np.ndarray
    number: np.ndarray
    wire: np.ndarray
    start: np.ndarray
    end: np.ndarray

    def take(self, chosen: np.ndarray) -> Self:
        return type(self)(*(values[chosen] for values in vars(self).values()))

    def merge(self, other: Self) -> Self:
        pairs = zip(vars(self).values(), vars(other).values(), strict=True)
        both = type(self)(*map(np.concatenate, pairs))
        return both.take(np.argsort(both.start, kind="stable"))

    def messages(self, *numbers: int) -> Self:
        return self.take(np.isin(self.number, numbers) & (self.wire == _DELIMITED))


def _varints_at(data: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The int64 values that start at `places`, and the places after them."""
    first = data[places]
    values, after, going = (first & 0x7F).astype(np.int64), places + 1, np.flatnonzero(first > 0x7F)
    for shift in range(7, 7 * _LONGEST_VARINT, 7):
        if not len(going):
            break
        digits = data[after[going]]
        values[going] |= (digits & 0x7F).astype(np.int64) << shift
        after[going] += 1
        going = going[digits > 0x7F]
    return values, after


class Examples:
    def __init__(self, records: list[bytes]) -> None:
        # Padded, so that a record that ends in mid-number cannot lead past the end.
        self._data = np.frombuffer(b"".join([*records, bytes(2 * _LONGEST_VARINT)]), np.uint8)
        self.is_bad = np.zeros(len(records), bool)
        """Which records are not Examples. The columns leave them out."""
        bounds = ragged.offsets_of(np.fromiter(map(len, records), np.int64, len(records)))
        rows = np.arange(len(records))
        whole = _Fields(rows, rows, rows, rows, bounds[:-1], bounds[1:])
        maps = self._inside(whole).messages(1, _FEATURE_LISTS)
        self._entries = self._inside(maps).messages(1)
        parts = self._inside(self._entries)
        self._keys, features = parts.messages(1), parts.messages(2)
        is_list = maps.number[self._entries.parent[features.parent]] == _FEATURE_LISTS
        self.has_lists = bool(is_list.any())
        """Whether some are SequenceExamples. The steps of a feature list are joined."""
        if self.has_lists:
            steps = self._inside(features.take(is_list)).messages(1)
            steps = replace(steps, parent=features.parent[is_list][steps.parent])
            features = features.take(~is_list).merge(steps)
        lists = self._inside(features).messages(BYTES_LIST, FLOAT_LIST, INT64_LIST)
        items = self._inside(lists)
        self._items = items = items.take(items.number == 1)
        self._kinds = lists.number[items.parent]
        self._entry_of_item = features.parent[lists.parent[items.parent]]

        is_packed, sizes = items.wire == _DELIMITED, items.end - items.start
        fits = np.select(
            [self._kinds == FLOAT_LIST, self._kinds == INT64_LIST],
            [
                (is_packed | (items.wire == _FIXED_32)) & (sizes % 4 == 0),
                (is_packed | (items.wire == _VARINT)) & (self._data[items.end - 1] < 0x80),
            ],
            is_packed,
        )
        self.is_bad[items.row[~fits]] = True

    def _inside(self, messages: _Fields) -> _Fields:
        parent = np.flatnonzero(messages.start < messages.end)
        places, found = messages.start[parent], [np.zeros((4, 0), np.int64)]
        while len(parent):
            tag, start = _varints_at(self._data, places)
            size, after = _varints_at(self._data, start)
            wire, limit = tag & 7, messages.end[parent]
            end = np.select(
                [wire == _DELIMITED, wire == _VARINT, wire == _FIXED_32, wire == _FIXED_64],
                [after + size, after, start + 4, start + 8],
                -1,
            )
            start = np.where(wire == _DELIMITED, after, start)
            is_whole = (tag >= 8) & (start <= end) & (end <= limit)
            self.is_bad[messages.row[parent[~is_whole]]] = True
            found.append(np.stack([parent, tag, start, end])[:, is_whole])
            goes_on = is_whole & (end < limit)
            parent, places = parent[goes_on], end[goes_on]
        table = np.concatenate(found, axis=1)
        parent, tag, start, end = table[:, np.argsort(table[0], kind="stable")]
        return _Fields(messages.row[parent], parent, tag >> 3, tag & 7, start, end)

    def columns(self, wanted: Collection[str] | None = None) -> tuple[list[str], dict]:
        """Every feature's name, and the lists of those that are wanted (default: all)."""
        keys = self._keys.take(~self.is_bad[self._keys.row])
        coded = ragged.slices(self._data, keys.start, keys.end).dictionary_encode()
        names = [name.decode(errors="replace") for name in coded.dictionary.to_pylist()]
        codes = coded.indices.to_numpy()
        # As in any map, the last of a record's entries with one key counts.
        last = len(codes) - 1 - np.unique((keys.row * len(names) + codes)[::-1], True)[1]
        code_of_entry = np.full(len(self._entries.row), -1)
        code_of_entry[keys.parent[last]] = codes[last]
        code_of_item = code_of_entry[self._entry_of_item]
        order = np.argsort(code_of_item, kind="stable")
        bounds = np.searchsorted(code_of_item[order], np.arange(len(names) + 1))
        return names, {
            name: self._column(name, order[bounds[code] : bounds[code + 1]])
            for code, name in enumerate(names)
            if wanted is None or name in wanted
        }

    def _column(self, name: str, chosen: np.ndarray) -> pa.LargeListArray:
        items, kinds = self._items.take(chosen), self._kinds[chosen]
        is_filled = (kinds == BYTES_LIST) | (items.start < items.end)
        items, kinds = items.take(is_filled), set(kinds[is_filled].tolist())
        if len(kinds) > 1:
            raise UserError(f"feature {name!r} has one type in some records and another in others.")
        values = ragged.slices(self._data, items.start, items.end)
        data, offsets = ragged.bytes_of(values)
        counts = None
        if kinds == {FLOAT_LIST}:
            values, counts = data.view("<f4"), np.diff(offsets) // 4
        elif kinds == {INT64_LIST}:
            ends = np.flatnonzero(data < 0x80) + 1
            values = _varints_at(data, np.append(0, ends[:-1]))[0]
            counts = np.diff(np.searchsorted(ends, offsets, "right"))
        elif not kinds:
            values = pa.nulls(0)
        lengths = np.bincount(items.row, counts, len(self.is_bad)).astype(np.int64)
        return ragged.lists(values, lengths[~self.is_bad])
