"""`label`: one class a row."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from tfpipe import ragged
from tfpipe.errors import UserError
from tfpipe.features.base import Decoding, Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.classes import Categorical, as_number


def reaches(column: Column, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Which scores are at or above the threshold, and the scores."""
    scores, present = column.numbers("float32")
    column.reject(~present | np.isnan(scores), "but a label needs a value. Fill it in.")
    return scores >= np.float32(threshold), scores


@dataclass(frozen=True, kw_only=True)
class Label(Categorical):
    kind: ClassVar[str] = "label"

    other: str | None = None
    """The one of `classes` that an empty or unlisted cell counts as."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None and len(self.names) not in (0, 2):
            raise UserError("`threshold` makes two classes, so `classes` must name two.")
        if self.other is not None and self.other not in self.names:
            raise UserError("`other` must be one of `classes`.")

    @property
    def score(self) -> str:
        return f"{self.name}/score"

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
            self.check(columns[0], values, codes)
            return Encoded(choices=coded)
        positive, scores = reaches(columns[0], self.threshold)
        choices = pa.DictionaryArray.from_arrays(positive.astype(np.int32), list(self.names))
        return Encoded({self.score: ragged.singles(scores)}, choices=choices)

    def members(self, choice: str) -> list[str]:
        return [choice]

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        return [numbers[0] for numbers in members]

    def outputs(self) -> list[str]:
        return [self.name] if self.threshold is None else [self.name, self.score]

    def fields(self) -> dict[str, Any]:
        """The class is not among them: the loader has it from the index."""
        import tensorflow as tf

        if self.threshold is None:
            return {}
        return {self.score: tf.io.FixedLenFeature([], tf.float32, 0.0)}

    def decode(self, batch: Decoding) -> dict[str, Any]:
        return {name: batch.parsed[name] for name in self.outputs()}
