"""Columns of text -> token ids with special tokens, cut to a length."""

import functools
import json
import posixpath
import re
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import tokenizers

from tfpipe.plumbing import ragged, storage
from tfpipe.tokenizer import words
from tfpipe.tokenizer.bundle import CHARACTERS, FIRST_BYTE_ID, Bundle, facts_of, read_bundle
from tfpipe.tokenizer.template import head_length, kept_lengths, template_for

_ID_LISTS = pa.large_list(pa.int32())
_TEXTS_PER_CALL = 512


@dataclass(frozen=True)
class Tokenized:
    ids: pa.LargeListArray
    type_ids: pa.LargeListArray | None
    truncated: np.ndarray


def backend_of(bundle: Bundle) -> tokenizers.Tokenizer:
    content = bundle["tokenizer.json"]
    if re.search(rb'"type":\s*"Unigram"', content):
        return _unigram_backend(json.loads(content))
    backend = tokenizers.Tokenizer.from_buffer(content)
    backend.no_padding()
    backend.no_truncation()
    return backend


def _unigram_backend(described: dict[str, Any]) -> tokenizers.Tokenizer:
    """tokenizers' JSON parser is off in a score's last bit, which turns some ties round."""
    model, added = described["model"], described["added_tokens"]
    hollow = {"model": model | {"vocab": [["", 0.0]], "unk_id": 0}, "added_tokens": []}
    parts = tokenizers.Tokenizer.from_str(json.dumps(described | hollow))
    vocabulary = list(map(tuple, model["vocab"]))
    backend = tokenizers.Tokenizer(
        tokenizers.models.Unigram(vocabulary, model["unk_id"], model.get("byte_fallback", False))
    )
    for part in ("normalizer", "pre_tokenizer", "decoder"):
        setattr(backend, part, getattr(parts, part))
    for token in added:
        del token["id"]
    backend.add_tokens([tokenizers.AddedToken(**token) for token in added])
    return backend


class Encoder:
    def __init__(self, bundle: Bundle) -> None:
        self._facts = facts_of(bundle)
        self.plain_ids = _engine(bundle)

    def __call__(self, columns: list[pa.Array], max_length: int, keep: str) -> Tokenized:
        is_pair = len(columns) > 1
        template = template_for(self._facts, len(columns))
        room = max_length - sum(map(len, template["specials"]))
        if keep == "head" and not is_pair and isinstance(self.plain_ids, words.WordCache):
            texts = [self.plain_ids.first(columns[0], room)]
        else:
            texts = [self.plain_ids(column) for column in columns]
        lengths = [ragged.lengths_of(text) for text in texts]
        kept = kept_lengths(lengths, room)

        # Each row is a few ranges of one pool: specials, head, tail, specials, and so on.
        pool: list[np.ndarray] = []
        starts: list = []
        counts: list = []
        for number, specials in enumerate(template["specials"]):
            starts.append(sum(map(len, pool)))
            counts.append(len(specials))
            pool.append(np.array(specials, np.int32))
            if number < len(texts):
                bounds = sum(map(len, pool)) + ragged.offsets_of(lengths[number])
                head = head_length(kept[number], keep)
                starts += [bounds[:-1], bounds[1:] - (kept[number] - head)]
                counts += [head, kept[number] - head]
                pool.append(texts[number].flatten().to_numpy())
        sizes = np.stack(np.broadcast_arrays(*counts), axis=1)
        places = ragged.ranges(
            np.stack(np.broadcast_arrays(*starts), axis=1).ravel(), sizes.ravel()
        )
        row_lengths = sizes.sum(axis=1)

        type_ids = None
        if is_pair:
            parts = zip(template["types"], pool, strict=True)
            types = np.concatenate([np.full(len(part), kind, np.int32) for kind, part in parts])
            type_ids = ragged.lists(types[places], row_lengths)
        ids = ragged.lists(np.concatenate(pool)[places], row_lengths)
        return Tokenized(ids, type_ids, np.sum(lengths, axis=0) > room)


_in_use: weakref.WeakValueDictionary[str, Encoder] = weakref.WeakValueDictionary()


@functools.lru_cache(maxsize=2)
def open_encoder(folder: str) -> Encoder:
    """Cached, so that a worker's tasks share the words seen so far.

    The folder is named by its content, so while anyone holds the result, no copy is read again.
    """
    name = posixpath.basename(folder)
    return _in_use.get(name) or _in_use.setdefault(name, Encoder(read_bundle(folder)))


def _engine(bundle: Bundle) -> Callable[[pa.Array], pa.LargeListArray]:
    engine = facts_of(bundle)["engine"]
    if engine == CHARACTERS:
        return _byte_ids
    if engine == "tokenizers":
        backend = backend_of(bundle)
        if words.splits_at_spaces(backend):
            return words.WordCache(backend)
        return _in_groups(
            lambda texts: [
                each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)
            ]
        )
    tokenizer = _python_tokenizer(bundle)
    return _in_groups(
        lambda texts: tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
    )


def decoder_of(bundle: Bundle) -> Callable[[list[int]], str]:
    engine = facts_of(bundle)["engine"]
    if engine == CHARACTERS:
        return lambda ids: bytes(n - FIRST_BYTE_ID for n in ids if n >= FIRST_BYTE_ID).decode(
            errors="replace"
        )
    tokenizer = backend_of(bundle) if engine == "tokenizers" else _python_tokenizer(bundle)
    return functools.partial(tokenizer.decode, skip_special_tokens=True)


def _python_tokenizer(bundle: Bundle) -> Any:
    from transformers import AutoTokenizer

    with tempfile.TemporaryDirectory() as folder:
        for name, content in bundle.items():
            storage.write(storage.join(folder, name), content)
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _in_groups(encode: Callable[[list[str]], list]) -> Callable[[pa.Array], pa.LargeListArray]:
    def encode_all(texts: pa.Array) -> pa.LargeListArray:
        return pa.concat_arrays(
            pa.array(encode(texts.slice(start, _TEXTS_PER_CALL).to_pylist()), _ID_LISTS)
            for start in range(0, len(texts), _TEXTS_PER_CALL)
        )

    return encode_all


def _byte_ids(texts: pa.Array) -> pa.LargeListArray:
    data, offsets = ragged.bytes_of(texts)
    return pa.LargeListArray.from_arrays(offsets, data.astype(np.int32) + FIRST_BYTE_ID)
