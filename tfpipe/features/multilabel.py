"""`multilabel`: any number of classes a row, from a column for each or from one list."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe import ragged
from tfpipe.errors import UserError
from tfpipe.features.base import Decoding, Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.classes import Categorical
from tfpipe.features.label import reaches

_JOINT = "\x1f"


def rarity_order(class_counts: np.ndarray) -> np.ndarray:
    """Class numbers, rarest first."""
    return np.argsort(class_counts, kind="stable")


@dataclass(frozen=True, kw_only=True)
class Multilabel(Categorical):
    kind: ClassVar[str] = "multilabel"
    max_columns: ClassVar[float] = math.inf

    separator: str = ","

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.columns) > 1 and len(self.names) not in (0, len(self.columns)):
            raise UserError("`classes` must name one class for each of `columns`.")
        if len(self.columns) == 1 and self.threshold is not None:
            raise UserError("`threshold` needs `columns`, with one column of scores a class.")
        if not self.separator:
            raise UserError("`separator` is empty. Quote it, as in ' '.")

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        if len(self.columns) == 1:
            return self, {}
        return replace(self, classes=self.classes or self.columns), {}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        if len(columns) == 1:
            items, counts = columns[0].items(self.separator)
            names = self.checked(items).dictionary_decode()
        else:
            marked = np.stack([self._marks(column) for column in columns], axis=1)
            names, counts = pa.array(self.names).take(np.nonzero(marked)[1]), marked.sum(axis=1)
        joint = pa.scalar(_JOINT, pa.large_string())
        joined = pc.binary_join(ragged.lists(names.cast(joint.type), counts), joint)
        return Encoded(choices=joined.dictionary_encode())

    def _marks(self, column: Column) -> np.ndarray:
        marks, scores = reaches(column, 1 if self.threshold is None else self.threshold)
        if self.threshold is None:
            column.reject(~marks & (scores != 0) | (scores > 1), "not 0 or 1. Set `threshold`.")
        return marks

    def members(self, choice: str) -> list[str]:
        return choice.split(_JOINT) if choice else []

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        """The rarest label. Rows without one form a stratum of their own, after the classes."""
        rank = np.argsort(rarity_order(class_counts)).tolist()
        return [min(numbers, key=rank.__getitem__, default=len(rank)) for numbers in members]

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        return {self.name: tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64)}

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        rows = batch.parsed[self.name]
        marks = tf.scatter_nd(
            tf.stack([rows.value_rowids(), rows.values], axis=1),
            tf.ones_like(rows.values, tf.float32),
            tf.stack([rows.nrows(), len(self.names)]),
        )
        return {self.name: tf.ensure_shape(marks, [None, len(self.names)])}
