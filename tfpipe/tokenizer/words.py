"""Tokenize each distinct word once, for tokenizers whose tokens never cross a space.

The tokenizer itself still makes every id, so the result is exact as long as texts are cut only
where it would cut them too. `splits_at_spaces` admits the pipelines for which that holds.
"""

import itertools
import json
import secrets
import threading
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tokenizers

from tfpipe.plumbing import ragged

_MAX_KNOWN_WORDS = 500_000
_WORDS_PER_CALL = 256
_KNOWN_WORDS_FOR_A_NEW = 100
_BYTES_SEARCHED = 32
# Seldom does text take more, so a head of this size mostly has all the tokens that are kept.
_BYTES_PER_TOKEN = 5.5

# No cut follows these. Byte-level BPE joins runs of white space, and Unicode's Prepend
# characters form one grapheme with the space, which SentencePiece's normalizer replaces whole.
_SPACES = [0x85, 0xA0, 0x1680, 0x180E, *range(0x2000, 0x200B), 0x2028, 0x2029, 0x202F, 0x205F]
_SPACES += [0x3000]
PREPEND = [*range(0x600, 0x606), 0x6DD, 0x70F, 0x890, 0x891, 0x8E2, 0xD4E, 0x110BD, 0x110CD]
PREPEND += [0x111C2, 0x111C3, 0x113D1, 0x1193F, 0x11941, 0x11A3A, *range(0x11A84, 0x11A8A)]
PREPEND += [0x11D46, 0x11F02]
_MAY_CUT_AFTER = np.ones((256, 256), bool)  # By the two bytes before the space.
_MAY_CUT_AFTER[:, : ord(" ") + 1] = False
for _code in _SPACES + PREPEND:
    _MAY_CUT_AFTER[tuple(chr(_code).encode()[-2:])] = False


def stages(part: Any) -> list[dict[str, Any]]:
    """The settings of each step of a normalizer or pre-tokenizer."""
    if part is None:
        return []
    state = json.loads(part.__getstate__())
    return state.get("normalizers") or state.get("pretokenizers") or [state]


def splits_at_spaces(backend: tokenizers.Tokenizer) -> bool:
    added = backend.get_added_tokens_decoder().values()
    if getattr(backend.model, "dropout", None) or not all(
        token.content.isascii() and token.content.split() == [token.content] and not token.rstrip
        for token in added
    ):
        return False
    cutters = stages(backend.pre_tokenizer)
    match [stage["type"] for stage in stages(backend.normalizer)], [s["type"] for s in cutters]:
        case [] | ["BertNormalizer"], ["BertPreTokenizer"]:
            return True
        case ["Precompiled"], ["WhitespaceSplit", "Metaspace"]:
            return cutters[1]["prepend_scheme"] == "always"
        case [], ["ByteLevel"]:
            return cutters[0]["use_regex"] and not cutters[0]["add_prefix_space"]
    return False


def cut_into_words(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Words, each with the spaces before it, and the number of each text's first word."""
    data, offsets = ragged.bytes_of(texts)
    starts = np.zeros(len(data) + 1, bool)
    spaces = np.flatnonzero(data[2:] == ord(" "))
    starts[spaces + 2] = _MAY_CUT_AFTER[data[spaces], data[spaces + 1]]
    starts[offsets] = True
    cuts = np.flatnonzero(starts)
    return ragged.binary(data, cuts), np.searchsorted(cuts, offsets)


def heads(texts: pa.Array, size: int) -> tuple[pa.Array, np.ndarray]:
    """Each text up to a cut soon after `size` bytes, if it has one there, and which had."""
    data, offsets = ragged.bytes_of(texts)
    starts, ends = offsets[:-1], offsets[1:].copy()
    rows = np.flatnonzero(ends - starts > size + _BYTES_SEARCHED)
    places = starts[rows, None] + size + np.arange(_BYTES_SEARCHED)
    is_cut = (data[places] == ord(" ")) & _MAY_CUT_AFTER[data[places - 2], data[places - 1]]
    found = is_cut.any(axis=1)
    ends[rows[found]] = places[found, is_cut[found].argmax(axis=1)]
    return ragged.slices(data, starts, ends) if found.any() else texts, rows[found]


class WordCache:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        # Many words go into one call, kept apart by a token that no text can be known to hold.
        self._marker = "\ue000" + secrets.token_hex(6)
        backend.add_special_tokens([tokenizers.AddedToken(self._marker, normalized=False)])
        self._marker_id = backend.token_to_id(self._marker)
        self._backend, self._lock = backend, threading.Lock()
        self._words = pa.array([], pa.large_binary())
        self._ids = pa.array([], pa.large_list(pa.int32()))

    def __call__(self, texts: pa.Array) -> pa.LargeListArray:
        words, first_words = cut_into_words(texts)
        # A lookup hashes all known words again, which a few new ones would not repay.
        is_few = len(words) < _WORDS_PER_CALL + len(self._words) // _KNOWN_WORDS_FOR_A_NEW
        with self._lock:
            ids = self._tokenize(words) if is_few else self._look_up(words)
        return pa.LargeListArray.from_arrays(ids.offsets.to_numpy()[first_words], ids.values)

    def _look_up(self, words: pa.Array) -> pa.LargeListArray:
        coded = words.dictionary_encode()
        codes = coded.indices.to_numpy()
        places = pc.index_in(coded.dictionary, self._words).fill_null(-1).to_numpy().copy()
        is_new = places < 0
        new_words = coded.dictionary.filter(is_new)
        new_ids = self._tokenize(new_words)
        places[is_new] = len(self._words) + np.arange(len(new_words))
        ids = pa.concat_arrays([self._ids, new_ids]).take(places).take(codes)

        if len(self._words) < _MAX_KNOWN_WORDS:
            # Most words met once are never met again, so large chunks keep only repeated ones.
            repeats = np.bincount(codes, minlength=len(places))[is_new]
            keep = repeats > (1 if len(self._words) > _MAX_KNOWN_WORDS // 2 else 0)
            self._words = pa.concat_arrays([self._words, new_words.filter(keep)])
            self._ids = pa.concat_arrays([self._ids, new_ids.filter(keep)])
        return ids

    def first(self, texts: pa.Array, count: int) -> pa.LargeListArray:
        """Each text's ids, of which those after the first `count + 1` may be left out."""
        shortened, cut = heads(texts, int(_BYTES_PER_TOKEN * count) + 2)
        ids = self(shortened)
        again = cut[ragged.lengths_of(ids)[cut] <= count]
        if not len(again):
            return ids
        order = np.arange(len(ids))
        order[again] = len(ids) + np.arange(len(again))
        return pa.concat_arrays([ids, self(texts.take(again))]).take(order)

    def _tokenize(self, words: pa.Array) -> pa.LargeListArray:
        texts = words.cast(pa.large_string()).to_pylist()
        groups = (
            self._marker.join(texts[start : start + _WORDS_PER_CALL]) + self._marker
            for start in range(0, len(texts), _WORDS_PER_CALL)
        )
        encoded = (
            self._backend.encode_batch_fast([group], add_special_tokens=False)[0].ids
            for group in groups
        )
        ids = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
        is_marker = ids == self._marker_id
        return ragged.lists(ids[~is_marker], np.diff(np.flatnonzero(is_marker), prepend=-1) - 1)
