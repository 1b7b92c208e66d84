"""`tokens`: ids that are already tokenized, and how any token ids become a padded batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfpipe.features import keys
from tfpipe.features.base import Decoding, Encoded, Feature, Places
from tfpipe.features.cells import Column
from tfpipe.plumbing import limits, ragged
from tfpipe.plumbing.errors import check_range


@dataclass(frozen=True, kw_only=True)
class Sequence(Feature):
    """A kind whose rows differ in length."""

    role = "content"
    has_length = True

    pad_id: int = 0
    max_length: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(1, limits.ROW_VALUES, max_length=self.max_length)
        check_range(-(2**31), 2**31 - 1, pad_id=self.pad_id)

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        return {self.name: tf.io.RaggedFeature(tf.int64)}

    def padded(self, batch: Decoding, field: str, fill: int) -> Any:
        import tensorflow as tf

        shape = tf.stack([-1, batch.width])
        values = tf.cast(batch.parsed[field].to_tensor(fill, shape=shape), tf.int32)
        return tf.ensure_shape(values, [None, None])


@dataclass(frozen=True, kw_only=True)
class Tokens(Sequence):
    kind: ClassVar[str] = "tokens"

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        values, counts = columns[0].number_lists("int32")
        starts = ragged.offsets_of(counts)[:-1]
        # Padding that came with the ids does not count as length.
        real = np.concatenate([[-1], np.flatnonzero(values != self.pad_id)])
        lengths = np.maximum(real[np.searchsorted(real, starts + counts) - 1] + 1 - starts, 0)
        limit = self.max_length or counts.max()
        kept = np.where(lengths > limit, limit, counts)

        def first(sizes: np.ndarray) -> np.ndarray:
            return values if (sizes == counts).all() else values[ragged.ranges(starts, sizes)]

        return Encoded(
            {self.name: ragged.lists(first(kept), kept)},
            lengths=np.minimum(lengths, limit),
            tallies={"truncated": lengths > limit},
            keys=keys.of_numbers(first(lengths), lengths),
        )

    def decode(self, batch: Decoding) -> dict[str, Any]:
        return {self.name: self.with_mask(self.padded(batch, self.name, self.pad_id))}

    def with_mask(self, ids: Any) -> dict[str, Any]:
        import tensorflow as tf

        real_ahead = tf.cumsum(tf.cast(ids != self.pad_id, tf.int32), axis=1, reverse=True)
        return {"input_ids": ids, "attention_mask": tf.minimum(real_ahead, 1)}
