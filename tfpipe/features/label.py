"""`label`: one class a row."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from tfpipe.features.base import NO_VALUE, Decoding, Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.classes import Categorical, as_number, is_gap
from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError


def reaches(
    column: Column, threshold: float, may_lack: bool | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Which scores are at or above the threshold, the scores, and which cells have none."""
    scores, present = column.numbers("float32")
    lacks = ~present | np.isnan(scores)
    if not may_lack:
        column.reject(lacks, "but a label needs a value. Fill it in, or set `missing: true`.")
    scores = np.where(lacks, np.float32(0), scores)
    return (scores >= np.float32(threshold)) & ~lacks, scores, lacks


@dataclass(frozen=True, kw_only=True)
class Label(Categorical):
    kind: ClassVar[str] = "label"
    is_column = True

    other: str | None = None
    """The one of `classes` that an empty or unlisted cell counts as."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None and len(self.names) not in (0, 2):
            raise UserError("`threshold` makes two classes, so `classes` must name two.")
        if self.other is not None and self.other not in self.names:
            raise UserError("`other` must be one of `classes`.")

    @property
    def is_input_by_default(self) -> bool:
        return bool(self.other)

    @property
    def stratum_names(self) -> tuple[str, ...]:
        return (*self.names, NO_VALUE) if self.missing else self.names

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        if self.threshold is None:
            return self, {}
        return replace(self, classes=self.classes or ("0", "1")), {}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        if self.threshold is None:
            coded = self.words(columns[0]).dictionary_encode()
            values, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
            if self.other is not None:
                # No error would tell that `1.0` is not the class `1`.
                numbers = zip(
                    self.number_of(values),
                    self.number_of(list(map(as_number, values))),
                    strict=True,
                )
                found = (exact if exact >= 0 else plain for exact, plain in numbers)
                known = [self.other if n < 0 else self.names[n] for n in found]
                return Encoded(choices=pa.array(known).take(codes).dictionary_encode())
            is_checked = np.array([bool(self.members(value)) for value in values], bool)
            self.check(columns[0], values, codes, is_checked)
            return Encoded(choices=coded)
        positive, scores, lacks = reaches(columns[0], self.threshold, self.missing)
        codes = np.where(lacks, 2, positive).astype(np.int32)
        choices = pa.DictionaryArray.from_arrays(codes, [*self.names, ""])
        return Encoded({self.score: ragged.singles(scores)}, choices=choices)

    def members(self, choice: str) -> list[str]:
        if self.missing and is_gap(choice):
            is_class = self.number_of([choice])[0] >= 0 if self.classes else choice
            return [choice] if is_class else []
        return [choice]

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        return [numbers[0] if numbers else len(self.names) for numbers in members]

    def outputs(self) -> list[str]:
        return [self.name] if self.threshold is None else [self.name, self.score]

    def fields(self) -> dict[str, Any]:
        """The class is not among them: the loader has it from the index."""
        import tensorflow as tf

        if self.threshold is None:
            return {}
        return {self.score: tf.io.FixedLenFeature([], tf.float32, 0.0)}

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        found = {name: batch.parsed[name] for name in self.outputs() if name in batch.parsed}
        if self.missing and self.name in found:
            found[self.name] = tf.where(found[self.name] < len(self.names), found[self.name], -1)
        return found
