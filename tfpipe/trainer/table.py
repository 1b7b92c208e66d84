"""Predictions as a table: kept on disk in row order, and read or written a block at a time.

Nothing here writes through a memory map, where a full disk would be a bus error.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from tfpipe import ragged
from tfpipe.features.base import Feature
from tfpipe.features.label import Label
from tfpipe.loader.reading import checks_of
from tfpipe.loader.selection import Selection
from tfpipe.shards.manifest import gaps_file
from tfpipe.trainer.run import Run

_CELLS_PER_BLOCK = 1 << 18
_BYTES_PER_BATCH = 4 << 20
_BEST_CLASS = -1
# What a spreadsheet would run. A sign before a plain word or number, as in the id -7fa3, is not.
_FORMULA = re.compile(r"^(?=\s*(=|[+\-@](?![\w.-]*$)))")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')


def score_columns(run: Run) -> dict[str, int]:
    """Each column's name, and the number of the class whose probability it holds."""
    name, task = run.target.name, run.task
    if len(task.classes) == 2 and not task.is_multilabel:
        return {name: 1}
    columns = {f"{name}:{label}": number for number, label in enumerate(task.classes)}
    return columns if task.is_multilabel else {name: _BEST_CLASS, **columns}


class Scores:
    """The `columns` of each row. An average needs every class until its last run has come."""

    def __init__(
        self, file: BinaryIO, rows: int, columns: dict[str, int], averaged_classes: int
    ) -> None:
        self.columns, self._file, self._is_sum = columns, file, bool(averaged_classes)
        self._numbers = np.array(list(columns.values()), np.int64)
        self.is_scored = np.zeros(rows, bool)
        """Out of fold, no run predicts the rows that only train."""
        self.width = averaged_classes or len(columns)

    def add(self, row_ids: np.ndarray, probabilities: np.ndarray) -> None:
        rows = (probabilities if self._is_sum else self._pick(probabilities)).astype(np.float32)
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

    def _pick(self, probabilities: np.ndarray) -> np.ndarray:
        picked = probabilities[:, self._numbers]
        best = np.where(np.isnan(probabilities[:, 0]), np.nan, probabilities.argmax(axis=1))
        picked[:, self._numbers == _BEST_CLASS] = best[:, None]
        return picked


def _stored_strings(selection: Selection, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row ids and values in storage order, which spares tracing a loader."""
    split, shards, count = selection.split, selection.shards, 0
    places = selection.index_columns("shard", "record", *["check"] * bool(split.stamp))
    row_ids = np.lexsort((places[1], places[0]))
    compression = "GZIP" if selection.manifest.compression else ""
    rows = 1 + _BYTES_PER_BATCH * split.rows // split.record_bytes
    for file in split.shards:
        path, end = shards.path(file.path), count + (file.records or 0)
        try:
            for batch in tf.data.TFRecordDataset(path, compression, _BYTES_PER_BATCH).batch(rows):
                own, count = row_ids[count : count + len(batch)], count + len(batch)
                if count > end or (
                    split.stamp and (places[2][own] != checks_of(batch).numpy()).any()
                ):
                    raise shards.blame(path)
                fields = {name: tf.io.FixedLenFeature([], tf.string, "")}
                yield own, tf.io.parse_example(batch, fields)[name].numpy()
        except tf.errors.OpError:
            raise shards.blame(path) from None
        if count != end:
            raise shards.blame(path)
    if not split.stamp:
        shards.check_unchanged()


class Strings:
    """A string feature's values, on disk and looked up by row."""

    def __init__(self, selection: Selection, name: str, path: str) -> None:
        self._extents = np.zeros((selection.split.rows, 2), np.int64)
        with open(path, "wb") as file:
            for row_ids, values in _stored_strings(selection, name):
                sizes = np.fromiter(map(len, values), np.int64)
                starts = file.tell() + ragged.offsets_of(sizes)[:-1]
                self._extents[row_ids] = np.stack([starts, sizes], axis=1)
                file.write(b"".join(values))
            file.write(b"\0")  # An empty file cannot be mapped.
        self._data = memoryview(np.memmap(path, np.uint8, "r"))  # type: ignore[arg-type]

    def __getitem__(self, rows: slice) -> list[str]:
        return [
            str(self._data[start : start + size], "utf-8", "backslashreplace")
            for start, size in self._extents[rows].tolist()
        ]


def passed_values(selection: Selection, feature: Feature, path: str) -> Strings | np.ndarray:
    """Of a string or a label, by row."""
    if not isinstance(feature, Label):
        return Strings(selection, feature.name, path)
    numbers = np.array(selection.split.cell_strata[feature.name])[
        selection.index_columns("cell")[0]
    ]
    return np.array(feature.names, object)[numbers]


def read_gaps(selection: Selection) -> list[dict[str, Any]]:
    """The source's rows that were skipped or empty, and so have no prediction."""
    if not selection.manifest.file(name := gaps_file(selection.name)):
        return []
    return list(map(json.loads, selection.shards.read(name).splitlines()))


@dataclass(frozen=True)
class Table:
    classes: tuple[str, ...]
    scores: Scores
    strings: dict[str, Strings | np.ndarray]
    gaps: list[dict[str, Any]]
    columns: list[str]

    def __len__(self) -> int:
        return len(self.scores.is_scored) + len(self.gaps)

    def frame(self) -> pd.DataFrame:
        texts: dict[str, list] = {}
        names = [name for name, number in self.scores.columns.items() if number != _BEST_CLASS]
        scores, start = np.empty((len(self), len(names)), np.float32), 0
        for own_texts, own_scores in self._blocks():
            for name, cells in own_texts.items():
                texts.setdefault(name, []).extend(cells)
            scores[start : (start := start + len(own_scores))] = own_scores
        parts = [pd.DataFrame(texts), pd.DataFrame(scores, columns=names, copy=False)]
        return pd.concat(parts, axis=1)[self.columns]

    def write(self, file: Any) -> None:
        file.write(f"{','.join(map(_as_cell, self.columns))}\r\n".encode())
        names = [name for name, number in self.scores.columns.items() if number != _BEST_CLASS]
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
        """The columns of text, and those of probabilities. A gap has None and NaN."""
        gap_rows = np.array([gap["before"] + n for n, gap in enumerate(self.gaps)], np.int64)
        is_class = np.array(list(self.scores.columns.values())) == _BEST_CLASS
        class_columns = [name for name, n in self.scores.columns.items() if n == _BEST_CLASS]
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
            for name, best in zip(class_columns, scores[:, is_class].T.tolist(), strict=True):
                texts[name] = [self.classes[int(n)] if n >= 0 else None for n in best]
            yield texts, scores[:, ~is_class]


def _as_cell(text: str | None) -> str:
    text = _FORMULA.sub("'", text or "")
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text
