"""Predictions as a table: kept on disk in row order, and read a block at a time.

Nothing here writes through a memory map, where a full disk would be a bus error.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np
import pandas as pd

from tfpipe.prediction.passed import Strings
from tfpipe.tasks import with_places
from tfpipe.tasks.base import Column, Task

CELLS_PER_BLOCK = 1 << 18

Block = tuple[dict[str, list], np.ndarray]
"""The columns of text, and those of `numbers`. A gap has None and NaN."""


def score_columns(tasks: list[Task]) -> dict[str, Column]:
    return {
        name: Column(place.start + column.first, column.classes)
        for task, place in with_places(tasks)
        for name, column in task.columns().items()
    }


class Scores:
    """The `columns` of each row. A sum needs every output until its last run has come."""

    def __init__(self, file: BinaryIO, rows: int, columns: dict[str, Column], is_sum: bool) -> None:
        self.columns, self._file, self._is_sum = columns, file, is_sum
        self._firsts = np.array([column.first for column in columns.values()], np.int64)
        self.classes = {n: each for n, each in enumerate(columns.values()) if each.classes}
        """The columns that hold a class's number, by their places."""
        self._sums = {n: list(each.plus) for n, each in enumerate(columns.values()) if each.plus}
        self.is_scored = np.zeros(rows, bool)
        """Out of fold, no run predicts the rows that only train."""
        ends = (
            max([each.first + (len(each.classes) or 1) - 1, *each.plus]) + 1
            for each in columns.values()
        )
        self.width = max(ends, default=0) if is_sum else len(columns)

    def add(self, row_ids: np.ndarray, predictions: np.ndarray) -> None:
        rows = (predictions[:, : self.width] if self._is_sum else self._pick(predictions)).astype(
            np.float32
        )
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
        for place, plus in self._sums.items():
            picked[:, place] += predictions[:, plus].sum(axis=1)
        for place, (first, classes, _) in self.classes.items():
            own = predictions[:, first : first + len(classes)]
            picked[:, place] = np.where(np.isnan(own[:, 0]), np.nan, own.argmax(axis=1))
        return picked


@dataclass(frozen=True)
class Table:
    scores: Scores
    strings: Mapping[str, Strings | np.ndarray | list]
    gaps: list[dict[str, Any]]
    columns: list[str]
    types: dict[str, Any] = field(default_factory=dict)
    """Arrow's, for the columns among `strings` that hold something else."""

    def stays_as_written(self, column: str | None) -> bool:
        """Even where a spreadsheet would run it. None is the header."""
        return False

    def __len__(self) -> int:
        return len(self.scores.is_scored) + len(self.gaps)

    @property
    def numbers(self) -> list[str]:
        return [name for name, column in self.scores.columns.items() if not column.classes]

    def frame(self) -> pd.DataFrame:
        texts, scores = self.whole()
        parts = [pd.DataFrame(texts), pd.DataFrame(scores, columns=self.numbers, copy=False)]
        return pd.concat(parts, axis=1).reindex(columns=self.columns)

    def whole(self) -> Block:
        texts: dict[str, list] = {}
        scores, start = np.empty((len(self), len(self.numbers)), np.float32), 0
        for own_texts, own_scores in self.blocks():
            for name, cells in own_texts.items():
                texts.setdefault(name, []).extend(cells)
            scores[start : (start := start + len(own_scores))] = own_scores
        return texts, scores

    def blocks(self, cells: int = CELLS_PER_BLOCK) -> Iterator[Block]:
        gap_rows = np.array([gap["before"] + n for n, gap in enumerate(self.gaps)], np.int64)
        names = list(self.scores.columns)
        step = 1 + cells // max(self.scores.width + len(self.strings), 1)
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
