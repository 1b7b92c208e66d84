"""A tokenizer's normalizer as TensorFlow lookups, tabulated by asking the normalizer itself.

tensorflow-text's own normalizer follows other Unicode tables and rules, and so gives other ids.
"""

import functools
import sys
import unicodedata
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.tokenizer.words import PREPEND

_CHARACTERS = [chr(code) for code in range(sys.maxunicode + 1) if not 0xD800 <= code < 0xE000]
_ABSENT = b"\xff"  # Not UTF-8, so no replacement.
# SentencePiece's table replaces a whole grapheme if it is shorter than this and starts with a key.
_SHORT_GRAPHEME_BYTES = 6
_SKIN_TONES_AND_TAGS = {*range(0x1F3FB, 0x1F400), *range(0xE0020, 0xE0080)}


def lookup_table(entries: dict, default: Any) -> tf.lookup.StaticHashTable:
    dtype = tf.string if isinstance(default, bytes) else tf.int64
    initializer = tf.lookup.KeyValueTensorInitializer(
        list(entries), list(entries.values()), tf.string, dtype
    )
    return tf.lookup.StaticHashTable(initializer, default)


class Normalizer(tf.Module):
    """Text -> normalized text with a space wherever the pre-tokenizer would cut."""

    def __init__(self, normalizer: Any, cutter: Any, by_grapheme: bool) -> None:
        super().__init__()
        normalize = normalizer.normalize_str if normalizer else str

        @functools.cache
        def spaced_character(character: str) -> str:
            parts = len(cutter.pre_tokenize_str(f"a{character}a"))
            return [character, " ", f" {character} "][parts - 1]

        def spaced(text: str) -> str:
            return "".join(map(spaced_character, text))

        changed = {old: new for old in _CHARACTERS if (new := normalize(old)) != old}
        cut = {old: new for old in _CHARACTERS if (new := spaced(changed.get(old, old))) != old}
        self.characters = lookup_table(cut, _ABSENT)
        self.graphemes = None
        if by_grapheme:
            for character in _CHARACTERS:
                parts = unicodedata.normalize("NFD", character)
                if len(parts) > 1 and normalize(parts) != "".join(map(normalize, parts)):
                    changed[parts] = normalize(parts)
            self.graphemes = lookup_table({k: spaced(v) for k, v in changed.items()}, _ABSENT)
            self.joins = tf.constant(_marks(lambda c: _joins(c, normalize)))
            self.prepends = tf.constant(_marks({*map(chr, PREPEND)}.__contains__))
            self.stands_alone = tf.constant(_marks(_is_control))

    def __call__(self, texts: tf.Tensor) -> tf.Tensor:
        codes = tf.strings.unicode_decode(texts, "UTF-8")
        characters = tf.strings.unicode_encode(codes.values[:, None], "UTF-8")
        found = self.characters.lookup(characters)
        parts = tf.where(found == _ABSENT, characters, found)
        if self.graphemes is not None:
            parts = self._replace_graphemes(codes, characters, parts)
        return tf.strings.unsorted_segment_join(parts, codes.value_rowids(), codes.nrows())

    def _replace_graphemes(self, codes: Any, characters: tf.Tensor, parts: tf.Tensor) -> tf.Tensor:
        assert self.graphemes is not None
        rows = codes.value_rowids()
        is_control = tf.gather(self.stands_alone, codes.values)
        continues = tf.gather(self.joins, codes.values) & ~tf.roll(is_control, 1, 0)
        continues |= tf.roll(tf.gather(self.prepends, codes.values), 1, 0) & ~is_control
        continues &= rows + 1 == tf.pad(rows + 1, [[1, 0]])[:-1]
        grapheme = tf.cumsum(tf.cast(~continues, tf.int64)) - 1
        graphemes = tf.strings.unsorted_segment_join(
            characters, grapheme, tf.reduce_sum(tf.cast(~continues, tf.int64))
        )
        found = tf.fill(tf.shape(graphemes), _ABSENT)
        for length in (3, 2, 1):  # The shortest key wins.
            match = self.graphemes.lookup(tf.strings.substr(graphemes, 0, length, "UTF8_CHAR"))
            found = tf.where(match == _ABSENT, found, match)
        is_replaced = (found != _ABSENT) & (tf.strings.length(graphemes) < _SHORT_GRAPHEME_BYTES)
        whole = tf.where(continues, b"", tf.gather(found, grapheme))
        return tf.where(tf.gather(is_replaced, grapheme), whole, parts)


def _joins(character: str, normalize: Callable[[str], str]) -> bool:
    """Whether it continues the grapheme before it."""
    if len(character.encode()) == 4:
        return unicodedata.category(character)[0] == "M" or ord(character) in _SKIN_TONES_AND_TAGS
    # "ª" is a key, so it swallows whatever joins it.
    return normalize(f"ª{character}") == "a" and bool(normalize(character))


def _is_control(character: str) -> bool:
    """Nothing joins these."""
    category = unicodedata.category(character)
    is_exempt = character in "\u200c\u200d" or ord(character) in PREPEND or ord(character) > 0xFFFF
    return category in ("Cc", "Zl", "Zp") or (category == "Cf" and not is_exempt)


def _marks(test: Callable[[str], bool]) -> np.ndarray:
    marks = np.zeros(sys.maxunicode + 1, bool)
    marks[list(map(ord, filter(test, _CHARACTERS)))] = True
    return marks
