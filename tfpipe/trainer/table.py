"""Predictions as a table: kept on disk in row order, and read or written a block at a time."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfpipe import ragged, storage
from tfpipe.loader.selection import Selection
from tfpipe.trainer.run import Run

_CELLS_PER_BLOCK = 1 << 18
_BYTES_PER_BATCH = 4 << 20
# What a spreadsheet would run. A sign before a plain word or number, as in the id -7fa3, is not.
_FORMULA = re.compile(r"^(?=\s*(=|[+\-@](?![\w.-]*$)))")


def _stored_strings(selection: Selection, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row ids and values in storage order, which spares tracing a loader."""
    fields = {name: tf.io.FixedLenFeature([], tf.string, "")}
    # Files that were adopted in place are in source order, and hold no row id of tfpipe's.
    if not selection.split.shards[0].is_adopted:
        fields["row_id"] = tf.io.FixedLenFeature([], tf.int64)
    compression, count = "GZIP" if selection.manifest.compression else "", 0
    rows = 1 + _BYTES_PER_BATCH * selection.split.rows // selection.split.record_bytes
    for batch in tf.data.TFRecordDataset(selection.shard_paths(), compression).batch(rows):
        parsed = tf.io.parse_example(batch, fields)
        yield np.asarray(parsed.get("row_id", count + np.arange(len(batch)))), parsed[name].numpy()
        count += len(batch)


class Strings:
    """A string feature's values, on disk and looked up by row."""

    def __init__(self, selection: Selection, name: str, path: str) -> None:
        self._extents = np.memmap(
            f"{path}.extents", np.int64, "w+", shape=(selection.split.rows, 2)
        )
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


@dataclass(frozen=True)
class Table:
    run: Run
    scores: np.ndarray
    strings: dict[str, Strings]
    columns: list[str]
    is_chief: bool

    def blocks(self) -> Iterator[pd.DataFrame]:
        step = 1 + _CELLS_PER_BLOCK // (self.scores.shape[1] + len(self.strings))
        for start in range(0, len(self.scores), step):
            rows = slice(start, start + step)
            cells = {name: values[rows] for name, values in self.strings.items()}
            cells |= score_columns(self.run, np.array(self.scores[rows]))
            yield pd.DataFrame({name: cells[name] for name in self.columns})

    def write(self, path: str) -> None:
        if not self.is_chief:
            return
        with storage.create(path) as file:
            for number, block in enumerate(self.blocks()):
                for name in block.select_dtypes(exclude="number"):
                    block[name] = [_FORMULA.sub("'", cell) for cell in block[name]]
                header = number == 0 and [_FORMULA.sub("'", name) for name in block]
                # With "\n" alone as the line end, a cell's lone "\r" would go unquoted.
                file.write(block.to_csv(index=False, header=header, lineterminator="\r\n").encode())


def score_columns(run: Run, scores: np.ndarray) -> dict[str, Any]:
    name, task = run.target.name, run.task
    if len(task.classes) == 2 and not task.is_multilabel:
        return {name: scores[:, 1]}
    columns = {f"{name}:{label}": scores[:, n] for n, label in enumerate(task.classes)}
    if task.is_multilabel:
        return columns
    return {name: np.array(task.classes)[scores.argmax(axis=1)], **columns}
