"""`text`: one column or several, tokenized when the shards are written."""

import codecs
import math
import re
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, Self

import pyarrow as pa

from tfpipe.features import keys
from tfpipe.features.base import Decoding, Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.files import names_files, read_each
from tfpipe.features.tokens import Sequence
from tfpipe.plumbing import ragged, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.tokenizer import bundle
from tfpipe.tokenizer.template import template_for

_CELLS_TRIED = 5


@dataclass(frozen=True, kw_only=True)
class Text(Sequence):
    kind: ClassVar[str] = "text"
    max_columns: ClassVar[float] = math.inf

    tokenizer: str
    truncate: Literal["head", "tail", "head_tail"] = "head"
    from_file: bool | None = None
    """Whether a cell names the file that holds the text."""
    stored_in: str | None = None
    """Set by the converter: the folder, beside the shards, that holds the tokenizer's files."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.stored_in and not re.fullmatch(r"tokenizers/\w+", self.stored_in):
            raise UserError("`stored_in` is set by the converter. Remove it.")

    @property
    def reads_files(self) -> bool:
        return bool(self.from_file)

    @property
    def is_pair(self) -> bool:
        """Whether it has token types: 0 for its first column, and 1 for all others."""
        return len(self.columns) > 1

    @property
    def _types(self) -> str:
        return f"{self.name}/token_type_ids"

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        files = bundle.resolve(self.tokenizer, base)
        facts = bundle.facts_of(files)
        max_length = self.max_length or facts["max_length"]
        specials = sum(map(len, template_for(facts, len(self.columns))["specials"]))
        if max_length < specials + len(self.columns):
            raise UserError(
                f"Feature {self.name!r}: `max_length` {max_length} leaves no room for text "
                f"beside the tokenizer's {specials} special tokens."
            )
        folder = f"tokenizers/{bundle.digest_of(files)}"
        prepared = replace(self, max_length=max_length, pad_id=facts["pad_id"], stored_in=folder)
        return prepared, {f"{folder}/{name}": content for name, content in files.items()}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        from tfpipe.tokenizer.encoder import open_encoder

        assert self.stored_in is not None
        assert self.max_length is not None
        encoder = open_encoder(storage.join(places.assets, self.stored_in))
        texts = [self._text(column, places.data) for column in columns]
        result = encoder(texts, self.max_length, self.truncate)
        fields = {self.name: result.ids}
        if result.type_ids is not None:
            fields[self._types] = result.type_ids
        return Encoded(
            fields,
            lengths=ragged.lengths_of(result.ids),
            tallies={"truncated": result.truncated},
            keys=keys.joint([keys.of_text(each) for each in texts]),
        )

    def _text(self, column: Column, data: str) -> pa.Array:
        if self.from_file:
            contents = read_each(column, data, lambda c: c.removeprefix(codecs.BOM_UTF8), b"")
            return replace(column, cells=pa.array(contents, pa.large_binary())).text()
        text = column.text()
        if self.from_file is None and names_files(text[:_CELLS_TRIED].to_pylist(), data):
            raise UserError(
                f"column {column.name!r} names files, such as {text[0].as_py()!r}. Give feature "
                f"{self.name!r} `from_file: true` to read them, or `false` to read their names."
            )
        return text

    def fields(self) -> dict[str, Any]:
        fields = super().fields()
        return {**fields, self._types: fields[self.name]} if self.is_pair else fields

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        lengths = batch.parsed[self.name].row_lengths()
        inputs = {
            "input_ids": self.padded(batch, self.name, self.pad_id),
            "attention_mask": tf.sequence_mask(lengths, batch.width, tf.int32),
        }
        if self.is_pair:
            inputs["token_type_ids"] = self.padded(batch, self._types, 0)
        return {self.name: inputs}
