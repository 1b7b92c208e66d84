"""`string`: kept as written, such as an id."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from tfpipe.features.base import Decoding, Encoded, Feature, Places
from tfpipe.features.cells import Column
from tfpipe.plumbing import ragged


@dataclass(frozen=True, kw_only=True)
class String(Feature):
    kind: ClassVar[str] = "string"
    role = "name"

    dtype: Literal["string", "bytes"] = "string"
    """`bytes` need not be UTF-8."""
    shown_as: str | None = None
    """Its name in predictions, if another feature has that name."""

    @property
    def may_be_absent(self) -> bool:
        return self.shown_as is not None

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        cells = columns[0].text() if self.dtype == "string" else columns[0].bounded()
        return Encoded({self.name: ragged.singles(cells)})

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        return {self.name: tf.io.RaggedFeature(tf.string)}

    def decode(self, batch: Decoding) -> dict[str, Any]:
        return {self.name: batch.parsed[self.name].to_tensor("", shape=[None, 1])[:, 0]}

    def default_outputs(self) -> list[str]:
        return []
