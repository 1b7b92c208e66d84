"""Decide where a split's rows will lie: their order, their shards, and the copy of rare rows."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from tfpipe.converter import partition
from tfpipe.converter.rows import Rows
from tfpipe.plumbing import ragged
from tfpipe.shards import example, index, records

_ROWS_PER_PASS = 1 << 18
_MAX_SHARDS = 100_000
# Spreading a smaller cell would move its rows far from their place in the chunks' own order.
_ROWS_WORTH_SPREADING = 256
_RARE_SHARE, _RARE_BYTES_AT_LEAST = 0.25, 2 * 10**9


@dataclass(frozen=True)
class Late:
    """The entries that were not known when a row was encoded."""

    rows: Rows

    @cached_property
    def _labels(self) -> dict[str, pa.Array]:
        return {
            name: example.entry(name, pa.array(each.members, pa.large_list(pa.int64())))
            for name, each in self.rows.labels.items()
        }

    def entries(self, row_ids: np.ndarray) -> pa.Array:
        codes = {name: each.codes[row_ids] for name, each in self.rows.labels.items()}
        labels = [each.take(codes[name]) for name, each in self._labels.items()]
        return example.concatenate(*labels, example.entry("row_id", ragged.singles(row_ids)))

    def record_sizes(self, row_ids: np.ndarray) -> np.ndarray:
        late = np.diff(ragged.bytes_of(self.entries(row_ids))[1])
        return example.example_sizes(self.rows.keys["size"][row_ids] + late) + records.FRAME_BYTES


@dataclass(frozen=True)
class Placement:
    """The arrays of one number a row are in storage order, in which a row's number is its place."""

    row_ids: np.ndarray
    sizes: np.ndarray
    bounds: np.ndarray
    """The place at which each shard begins, and then the number of rows."""
    rare: list[np.ndarray]
    """For each shard, the places of the rows in its rare file, in that file's order."""


def place_rows(rows: Rows, shard_bytes: int, rare_share: float | None) -> Placement:
    order, late = _storage_order(rows), Late(rows)
    passes = np.split(order, range(_ROWS_PER_PASS, len(order), _ROWS_PER_PASS))
    sizes = np.concatenate([late.record_sizes(row_ids) for row_ids in passes])
    shard_bytes = max(shard_bytes, int(sizes.sum()) // _MAX_SHARDS)
    shards = ragged.equal_parts(np.arange(len(order)), sizes, shard_bytes)
    strata = [each.of_row for each in rows.strata.values()]
    classes = partition.combine(strata, len(rows))[order]
    is_rare = _rare_classes(classes, sizes, rare_share)
    rare = [places[is_rare[classes[places]]] for places in shards]
    return Placement(
        row_ids=order,
        sizes=sizes,
        bounds=ragged.offsets_of(np.array(list(map(len, shards)))),
        rare=[places[ragged.stable_order(classes[places])] for places in rare],
    )


def _storage_order(rows: Rows) -> np.ndarray:
    """A shuffle in which each cell is spread evenly: its k-th row of n lies in the k-th n-th.

    The loader takes a class's cells in step. Left to chance, they would drift hundreds of rows
    apart, and a stretch of the class would no longer be a stretch of the shards.
    """
    order = np.argsort(rows.keys["order"])
    cells, folds = rows.cells[order], rows.folds()[order]
    is_spread = np.bincount(cells) >= _ROWS_WORTH_SPREADING
    groups = np.where(is_spread[cells], cells + folds.max() + 1, folds)
    counts = np.bincount(groups)
    order = order[ragged.stable_order(groups)]
    ranks = ragged.ranges(np.zeros_like(counts), counts)
    chance = rows.keys["order"][order] % 2**20 / 2**20
    return order[np.argsort((ranks + chance) / np.repeat(counts, counts), kind="stable")]


def _rare_classes(classes: np.ndarray, sizes: np.ndarray, share: float | None) -> np.ndarray:
    """Which combinations of classes are copied: the smallest first, while they fit the share."""
    total, counts = int(sizes.sum()), np.bincount(classes)
    if share is not None:
        budget = share * total
    elif len(sizes) > index.WINDOW_ROWS or total > index.WINDOW_BYTES:
        budget = max(_RARE_SHARE * total, _RARE_BYTES_AT_LEAST)
    else:  # The loader reads such a split whole.
        budget = 0
    class_bytes = np.where(
        counts < index.SPARSE_SHARE * len(sizes), np.bincount(classes, sizes), np.inf
    )
    order = np.argsort(class_bytes, kind="stable")
    is_rare = np.zeros(len(counts), bool)
    is_rare[order] = np.cumsum(class_bytes[order]) <= budget
    return is_rare
