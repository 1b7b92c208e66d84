"""`tfpipe.Vocabulary`: from the token ids of shards back to text."""

from typing import Any

import numpy as np

from tfpipe.features.text import Text
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, check_choice, listing
from tfpipe.shards.manifest import Manifest
from tfpipe.tokenizer.bundle import facts_of, read_bundle
from tfpipe.tokenizer.encoder import decoder_of


class Vocabulary:
    """Of a text feature, which may go unnamed if it is the only one.

    `size` is one more than the highest id. `start_id` and `end_id` are the tokens around a text,
    or None if the tokenizer has none, and `pad_id` fills a batch.
    """

    @checked
    def __init__(self, shards: storage.PathLike, feature: str | None = None) -> None:
        folder = storage.absolute(shards)
        features = Manifest.read(folder).spec.features
        texts = {name: each for name, each in features.items() if isinstance(each, Text)}
        if feature is None and len(texts) != 1:
            raise UserError(f"Name a text feature. Those of the shards are: {listing(texts)}.")
        check_choice("text feature", feature := feature or next(iter(texts)), texts)
        bundle = read_bundle(storage.join(folder, texts[feature].stored_in or ""))
        facts = facts_of(bundle)
        before, after = facts["single"]["specials"]
        self.size: int = facts["vocabulary_size"]
        self.pad_id: int = facts["pad_id"]
        self.start_id: int | None = before[0] if before else None
        self.end_id: int | None = after[0] if after else None
        self._decode, self._is_pair = decoder_of(bundle), texts[feature].is_pair

    def decode(self, ids: Any) -> Any:
        """A string for a row of ids, or a list for a batch. Special tokens are left out.

        A single text stops at its `end_id`, so whatever a model wrote after that does no harm.
        """
        if not hasattr(ids, "__len__"):
            raise UserError("`decode` takes a row of token ids, or a batch of rows.")
        if len(getattr(ids, "shape", ())) > 1 or (len(ids) and np.ndim(ids[0])):
            return list(map(self.decode, np.asarray(ids) if hasattr(ids, "shape") else ids))
        row = np.asarray(ids)
        if row.size and (row.dtype.kind not in "iu" or not 0 <= row.min() <= row.max() < self.size):
            raise UserError(f"Token ids are whole numbers from 0 to {self.size - 1:,}.")
        ends = np.flatnonzero(row == self.end_id)
        return self._decode((row[: ends[0]] if len(ends) and not self._is_pair else row).tolist())
