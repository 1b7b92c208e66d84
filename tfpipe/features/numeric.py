"""`array` and `number`: numbers in a fixed shape, a `number` being the shape of none."""

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np

from tfpipe import limits, ragged
from tfpipe.errors import UserError
from tfpipe.features import keys
from tfpipe.features.base import Decoding, Encoded, Feature, Places
from tfpipe.features.cells import Column


@dataclass(frozen=True, kw_only=True)
class Array(Feature):
    kind: ClassVar[str] = "array"
    max_columns: ClassVar[float] = math.inf
    role = "numbers"

    dtype: Literal["float32", "int32", "int64", "uint8"] = "float32"
    shape: tuple[int, ...] | None = None
    missing: str | None = None
    """Stands in for an empty cell at load, where `NAME/present` tells which cells were filled."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shape and min(self.shape) < 1:
            raise UserError(f"`shape` needs sizes of 1 or more, not {list(self.shape)}.")
        if self.size > limits.ROW_VALUES:
            raise UserError(f"`shape` may hold up to {limits.ROW_VALUES:,} values.")
        try:
            self._fill()
        except (ValueError, OverflowError):
            raise UserError(f"`missing` must be a {self.dtype}, not {self.missing!r}.") from None

    def _fill(self) -> np.generic:
        return np.dtype(self.dtype).type((self.missing or "0").lower().replace(".nan", "nan"))

    @property
    def size(self) -> int:
        return math.prod(self.shape or ())

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        if self.shape is not None:
            return self, {}
        if len(self.columns) == 1:
            raise UserError(f"Feature {self.name!r}: an array in one column needs its `shape`.")
        return replace(self, shape=(len(self.columns),)), {}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        if len(columns) == 1 and self.shape:
            values, counts = columns[0].number_lists(self.dtype)
        else:
            read = [column.numbers(self.dtype) for column in columns]
            table, present = (np.stack(part, axis=1) for part in zip(*read, strict=True))
            for column, filled in zip(columns, present.T, strict=True):
                column.reject(~filled & present.any(axis=1), "but the array's other cells are not.")
            values, counts = table[present], present.sum(axis=1)
        if self.missing is None:
            columns[0].reject(counts == 0, "which is no number. Fill it in, or set `missing`.")
        columns[0].reject(
            (counts != 0) & (counts != self.size),
            f"but the shape {list(self.shape or ())} needs {self.size} values.",
        )
        return Encoded(
            {self.name: ragged.lists(values, counts)},
            keys=keys.of_numbers(values, counts, distinctive_from=math.inf),
        )

    def outputs(self) -> list[str]:
        return [self.name] if self.missing is None else [self.name, f"{self.name}/present"]

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        return {self.name: tf.io.RaggedFeature(tf.float32 if self.dtype == "float32" else tf.int64)}

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        rows = batch.parsed[self.name]
        values = tf.cast(rows.to_tensor(self._fill().item(), shape=[None, self.size]), self.dtype)
        if self.missing is not None:  # A NaN in a filler row would spoil the loss despite weight 0.
            values = tf.where(batch.is_real[:, None], values, tf.zeros_like(values))
        return {
            self.name: tf.reshape(values, [-1, *(self.shape or ())]),
            f"{self.name}/present": rows.row_lengths() > 0,
        }


@dataclass(frozen=True, kw_only=True)
class Number(Array):
    kind: ClassVar[str] = "number"
    max_columns: ClassVar[float] = 1

    shape: tuple[int, ...] | None = ()
