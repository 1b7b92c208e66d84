"""Predictions as a table: kept on disk in row order, and read or written a block at a time.

Nothing here writes through a memory map, where a full disk would be a bus error.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.plumbing import ragged
from tfpipe.prediction.passed import Strings
from tfpipe.tasks.base import Column

_CELLS_PER_BLOCK = 1 << 18
# What a spreadsheet would run. A sign before a plain word or number, as in the id -7fa3, is not.
_FORMULA = re.compile(r"^(?=\s*(=|[+\-@](?![\w.-]*$)))")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


class Scores:
    """The `columns` of each row. An average needs every output until its last run has come."""

    def __init__(
        self, file: BinaryIO, rows: int, columns: dict[str, Column], averaged_outputs: int
    ) -> None:
        self.columns, self._file, self._is_sum = columns, file, bool(averaged_outputs)
        self._firsts = np.array([column.first for column in columns.values()], np.int64)
        self.classes = {n: each for n, each in enumerate(columns.values()) if each.classes}
        """The columns that hold a class's number, by their places."""
        self.is_scored = np.zeros(rows, bool)
        """Out of fold, no run predicts the rows that only train."""
        self.width = averaged_outputs or len(columns)

    def add(self, row_ids: np.ndarray, predictions: np.ndarray) -> None:
        rows = (predictions if self._is_sum else self._pick(predictions)).astype(np.float32)
        self.is_scored[row_ids] = True
        for row_id, values in zip(row_ids.tolist(), rows, strict=True):
            total = values + self._read(row_id, 1)[0] if self._is_sum else values
            self._file.seek(row_id * values.nbytes)
            self._file.write(total.tobytes())

    def __getitem__(self, rows: slice) -> np.ndarray:
        stored = self._read(rows.start, rows.stop - rows.start)
        stored[~self.is_scored[rows]] = np.nan
        return self._pick(stored) if self._is_sum else stored

    def _read(self, start: int, count: int) -> np.ndarray:
        values = np.zeros((count, self.width), np.float32)
        self._file.seek(start * self.width * values.itemsize)
        self._file.readinto(values.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        return values

    def _pick(self, predictions: np.ndarray) -> np.ndarray:
        picked = predictions[:, self._firsts]
        for place, (first, classes) in self.classes.items():
            own = predictions[:, first : first + len(classes)]
            picked[:, place] = np.where(np.isnan(own[:, 0]), np.nan, own.argmax(axis=1))
        return picked


@dataclass(frozen=True)
class Table:
    scores: Scores
    strings: dict[str, Strings | np.ndarray]
    gaps: list[dict[str, Any]]
    columns: list[str]

    def __len__(self) -> int:
        return len(self.scores.is_scored) + len(self.gaps)

    def frame(self) -> pd.DataFrame:
        texts: dict[str, list] = {}
        names = [name for name, column in self.scores.columns.items() if not column.classes]
        scores, start = np.empty((len(self), len(names)), np.float32), 0
        for own_texts, own_scores in self._blocks():
            for name, cells in own_texts.items():
                texts.setdefault(name, []).extend(cells)
            scores[start : (start := start + len(own_scores))] = own_scores
        parts = [pd.DataFrame(texts), pd.DataFrame(scores, columns=names, copy=False)]
        return pd.concat(parts, axis=1)[self.columns]

    def write(self, file: Any) -> None:
        file.write(f"{','.join(map(_as_cell, self.columns))}\r\n".encode())
        names = [name for name, column in self.scores.columns.items() if not column.classes]
        order = None
        for texts, scores in self._blocks():
            if order is None:
                places = {name: number for number, name in enumerate([*texts, *names])}
                order = np.array([places[name] for name in self.columns])
            by_column = [pa.array(map(_as_cell, cells), pa.string()) for cells in texts.values()]
            numbers = pa.array(scores.T.ravel(), from_pandas=True).cast(pa.string()).fill_null("")
            rows = np.arange(len(scores))
            cells = pa.concat_arrays([*by_column, numbers]).take(
                (rows[:, None] + order * len(rows)).ravel()
            )
            lines = pc.binary_join(ragged.lists(cells, np.full(len(rows), len(order))), ",")
            # A reader would pass over an empty line.
            file.write("".join((line or '""') + "\r\n" for line in lines.to_pylist()).encode())

    def _blocks(self) -> Iterator[tuple[dict[str, list], np.ndarray]]:
        """The columns of text, and those of predictions. A gap has None and NaN."""
        gap_rows = np.array([gap["before"] + n for n, gap in enumerate(self.gaps)], np.int64)
        names = list(self.scores.columns)
        step = 1 + _CELLS_PER_BLOCK // (self.scores.width + len(self.strings))
        for start in range(0, len(self), step):
            end = min(start + step, len(self))
            first, last = np.searchsorted(gap_rows, [start, end]).tolist()
            kept, own = slice(start - first, end - last), self.gaps[first:last]
            places = [gap["before"] - kept.start for gap in own]
            scores = np.insert(self.scores[kept], places, np.nan, axis=0)
            texts = {
                name: np.insert(
                    np.array(values[kept], object), places, [g["strings"].get(name) for g in own]
                ).tolist()
                for name, values in self.strings.items()
            }
            for place, column in self.scores.classes.items():
                best = scores[:, place].tolist()
                texts[names[place]] = [column.classes[int(n)] if n >= 0 else None for n in best]
            yield texts, np.delete(scores, list(self.scores.classes), axis=1)


def _as_cell(value: str | int | None) -> str:
    text = _FORMULA.sub("'", "" if value is None else str(value))
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
