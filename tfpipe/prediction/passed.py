"""What passes from shards into a table of predictions: strings, labels, folds and gaps."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.features.base import Feature
from tfpipe.loader.reading import checks_of
from tfpipe.loader.selection import Selection
from tfpipe.loader.stages import untuned
from tfpipe.plumbing import ragged
from tfpipe.shards.manifest import gaps_file

_BYTES_PER_BATCH = 4 << 20


def _stored_strings(selection: Selection, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row ids and values in storage order, which spares tracing a loader."""
    split, shards, count = selection.split, selection.shards, 0
    places = selection.index_columns("shard", "record", *["check"] * bool(split.stamp))
    row_ids = np.lexsort((places[1], places[0]))
    compression = "GZIP" if selection.manifest.compression else ""
    rows = split.rows_in(_BYTES_PER_BATCH)
    for file in split.shards:
        path, end = shards.path(file.path), count + (file.records or 0)
        try:
            records = tf.data.TFRecordDataset(path, compression, _BYTES_PER_BATCH)
            for batch in untuned(records.batch(rows)):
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
        self._data = memoryview(np.memmap(path, np.uint8, "r"))

    def __getitem__(self, rows: slice) -> list[str]:
        return [
            str(self._data[start : start + size], "utf-8", "backslashreplace")
            for start, size in self._extents[rows].tolist()
        ]


def passed_values(selection: Selection, feature: Feature, path: str) -> Strings | np.ndarray:
    """Of a string or a label, by row."""
    if feature.role == "name":
        return Strings(selection, feature.name, path)
    numbers = np.array(selection.split.cell_strata[feature.name])[
        selection.index_columns("cell")[0]
    ]
    return np.array([*getattr(feature, "names", ()), None], object)[numbers]


def folds_of(selection: Selection) -> np.ndarray:
    """By row. None for one that only trains."""
    folds: Any = selection.manifest.spec.folds
    by_cell = [fold if fold < folds.count else None for fold in selection.split.cell_folds]
    return np.array(by_cell, object)[selection.index_columns("cell")[0]]


def read_gaps(selection: Selection) -> list[dict[str, Any]]:
    """The source's rows that were skipped or empty, and so have no prediction."""
    if not selection.manifest.file(name := gaps_file(selection.name)):
        return []
    return list(map(json.loads, selection.shards.read(name).splitlines()))
