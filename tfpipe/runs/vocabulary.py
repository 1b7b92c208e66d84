"""Token ids mean something only to a model with the vocabulary that made them."""

import json

import numpy as np

from tfpipe.features.base import Feature
from tfpipe.features.text import Text
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.models.network import TokenUsage
from tfpipe.plumbing import folders, hub, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import used_ids_file
from tfpipe.tokenizer import bundle
from tfpipe.tokenizer.bundle import FACTS

_VOCABULARY_FILES = (
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "sentencepiece.bpe.model",
    "spm.model",
)


def check_checkpoint(selection: Selection, inputs: list[Feature], model: str) -> None:
    for feature in inputs:
        if isinstance(feature, Text) and hub.find_any(model, _VOCABULARY_FILES):
            vocabulary = bundle.facts_of(bundle.resolve(model))["vocabulary"]
            _check(selection, feature, vocabulary, model, model)


def check_run(selection: Selection, ours: Feature, theirs: Feature, run: str) -> None:
    if isinstance(ours, Text) and isinstance(theirs, Text):
        facts = storage.read(storage.join(run, f"{ours.stored_in}/{FACTS}"))
        _check(selection, theirs, json.loads(facts)["vocabulary"], run, ours.tokenizer)


def _check(
    selection: Selection, feature: Text, vocabulary: str, model: str, tokenizer: str
) -> None:
    facts = json.loads(selection.shards.read(f"{feature.stored_in}/{FACTS}"))
    if facts["vocabulary"] != vocabulary:
        raise UserError(
            f"The model {model!r} has another vocabulary than {feature.tokenizer!r}, which "
            f"tokenized the shards. Set `tokenizer: {tokenizer}` in the spec and convert again."
        )


def copy_tokenizers(shards: Shards, inputs: list[Feature], run: str) -> None:
    places = tuple(f"{each.stored_in}/" for each in inputs if isinstance(each, Text))
    for file in shards.manifest.files:
        if file.path.startswith(places) and ".." not in file.path:
            folders.write(storage.join(run, file.path), shards.read(file.path))


def token_usage(selection: Selection, feature: str) -> TokenUsage:
    """In all splits, since one network serves training and validation."""
    bitmap = selection.shards.read(used_ids_file(selection.manifest.spec, feature))
    used = np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8)))
    longest = max(split.lengths[-1] for split in selection.manifest.splits.values())
    return TokenUsage(
        np.union1d(used, [getattr(selection.manifest.spec.features[feature], "pad_id", 0)]), longest
    )
