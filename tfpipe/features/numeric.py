"""`array` and `number`: numbers in a fixed shape, a `number` being the shape of none."""

import io
import math
import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from tfpipe.features import keys
from tfpipe.features.base import NO_VALUE, Decoding, Encoded, Feature, Places
from tfpipe.features.cells import Column
from tfpipe.features.files import Unusable, read_each
from tfpipe.plumbing import limits, ragged
from tfpipe.plumbing.errors import UserError, check_range

DEFAULT_BINS = 10

_MOST_BINS = 1000
_WRITTEN_NUMBERS = re.compile(rb"[\w\s.,+\-\[\]()]*")


@dataclass(frozen=True, kw_only=True)
class Array(Feature):
    kind: ClassVar[str] = "array"
    max_columns: ClassVar[float] = math.inf
    role = "numbers"
    is_column = True

    dtype: Literal["float32", "int32", "int64", "uint8"] = "float32"
    shape: tuple[int, ...] | None = None
    missing: str | None = None
    """Stands in for an empty cell at load, where `NAME/present` tells which cells were filled."""
    from_file: bool | None = None
    """Whether a cell names a .npy file. By default the first cell decides."""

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
    def reads_files(self) -> bool:
        return bool(self.from_file)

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
            values, counts = self._lists(columns[0], places).number_lists(self.dtype)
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
            keys=keys.of_numbers(values, counts),
        )

    def _lists(self, column: Column, places: Places) -> Column:
        """With its numbers in place of cells that name a file or hold raw bytes."""
        if self.from_file:
            arrays = list(read_each(column, places.data, self._from_npy, np.zeros(0, np.uint8)))
        elif column.is_text or not (arrays := self._from_raw_bytes(column)):
            return column
        counts = np.array(list(map(len, arrays)))
        return replace(column, cells=ragged.lists(np.concatenate(arrays), counts))

    def _from_npy(self, content: bytes) -> np.ndarray:
        try:
            values = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
        except (ValueError, MemoryError) as error:
            raise Unusable(f"is no .npy file of numbers ({error})") from None
        sides = tuple(side for side in self.shape or () if side > 1)
        if values.dtype.kind not in "biuf" or values.squeeze().shape not in (sides, (self.size,)):
            raise Unusable(f"holds {values.dtype} in the shape {list(values.shape)}, not `shape`")
        return values.ravel().astype(np.float64 if values.dtype.kind == "f" else np.int64)

    def _from_raw_bytes(self, column: Column) -> list[np.ndarray]:
        """Empty unless the cells are what `tobytes` gives."""
        kind = column.cells.type.value_type if column.holds_lists else column.cells.type
        if not (kind in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind)):
            return []
        cells, size = column.raw().to_pylist(), self.size * np.dtype(self.dtype).itemsize
        # So many numbers, written out, would not fit into as many bytes.
        is_raw = self.dtype == "uint8" and self.size > 1 and len(cells[0]) == size
        if not is_raw and all(map(_WRITTEN_NUMBERS.fullmatch, cells)):
            return []
        wrong = [len(cell) not in (0, size) for cell in cells]
        column.reject(np.array(wrong), f"but as raw {self.dtype}, `shape` needs {size:,} bytes.")
        return [np.frombuffer(cell if len(cell) == size else b"", self.dtype) for cell in cells]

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
    bins: int | None = None
    """At most this many, of equal width, to stratify and balance on."""
    edges: tuple[float, ...] | None = None
    """Between the bins. By default the converter sets them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(2, _MOST_BINS, bins=self.bins)
        check_range(0, _MOST_BINS, edges=len(self.edges or ()))
        if sorted({*(self.edges or ())}) != list(self.edges or ()):
            raise UserError("`edges` must rise.")

    @property
    def is_binned(self) -> bool:
        return bool(self.bins or self.edges)

    @property
    def stratum_names(self) -> tuple[str, ...]:
        if not self.is_binned:
            return ()
        names = ("lowest", *(f"from {edge:.7g}" for edge in self.edges or ()))
        return names if self.missing is None else (*names, NO_VALUE)

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        encoded = super().encode(columns, places)
        if not self.is_binned:
            return encoded
        lists = encoded.fields[self.name]
        values = np.full(len(lists), np.nan)
        values[ragged.lengths_of(lists) > 0] = lists.values.to_numpy()
        return replace(encoded, binned=values)

    def with_edges(self, values: np.ndarray) -> Self:
        """At round numbers and ignoring outliers, so that an edit of the data seldom moves them."""
        if self.edges or not len(values := values[np.isfinite(values)]):
            return self
        low, high = np.quantile(values, [0.005, 0.995], method="nearest")
        is_whole = (values == np.round(values)).all()
        least = max((high - low) / ((self.bins or 2) - 1), 1.0 if is_whole else 1e-30)
        unit = 10 ** math.floor(math.log10(least))
        width = next(unit * n for n in (1, 2, 5, 10) if unit * n >= least)
        # The top of a scale is a class of its own only among whole numbers.
        end = math.floor(high / width) + 1 if is_whole else math.ceil(high / width)
        numbers = range(math.floor(low / width) + 1, end) if high > low else ()
        return replace(self, edges=tuple(sorted({float(f"{n * width:.12g}") for n in numbers})))

    def strata(self, values: np.ndarray) -> np.ndarray:
        # In the precision that the numbers are stored in, or 0.7 would fall below its edge.
        edges = np.array(self.edges or (), np.float32 if self.dtype == "float32" else np.float64)
        return np.where(
            np.isnan(values), len(self.stratum_names) - 1, np.searchsorted(edges, values, "right")
        )
