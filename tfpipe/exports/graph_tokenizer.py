"""A text feature's tokenizer as TensorFlow ops, giving the converter's ids. For SavedModels."""

import json
import re
from typing import Any

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tokenizers import pre_tokenizers

from tfpipe.exports.graph_normalizer import Normalizer, lookup_table
from tfpipe.features.text import Text
from tfpipe.plumbing.errors import UserError
from tfpipe.tokenizer import bundle as bundles
from tfpipe.tokenizer import encoder, template, words

try:
    import tensorflow_text
except ImportError:
    raise UserError(
        "Tokenizing in a SavedModel needs tensorflow-text, which the TPU set-up leaves out. "
        "Export on another machine."
    ) from None

_PROBES = [
    "",
    "a[SEP]b [MASK] <s>c</s> <mask>d",
    "Héllo, wörld!!!!!!! It's 3.14…  ≠ ½ ™ ﬁn İSTANBUL ΟΔΟΣ ß",
    "e\u0301 ª\u0301 \u0301a a\u0323\u0302 你好，世界 한국어 ｶﾞ नमस्ते مرحبا 👩🏽‍💻 ❤️",
    "a\0b\x7f\u200b\u00ad\u00a0\u3000\t\r\n\ufffd▁c ##ing " + "long" * 30,
]
_UNKNOWN_PENALTY = 10.0


class WordPiece(tf.Module):
    def __init__(self, model: dict[str, Any]) -> None:
        super().__init__()
        self._longest = model["max_input_chars_per_word"]
        self._ids = tf.constant(list(model["vocab"].values()))
        self._pieces = tensorflow_text.FastWordpieceTokenizer(
            list(model["vocab"]),
            model["continuing_subword_prefix"],
            max_bytes_per_word=4 * self._longest,
            unknown_token=model["unk_token"],
            no_pretokenization=True,
        )

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        # The limit counts characters here, and bytes in tensorflow-text.
        too_long = tf.strings.length(texts, "UTF8_CHAR") > self._longest
        found = self._pieces.tokenize(tf.where(too_long, "x" * (4 * self._longest + 1), texts))
        return found.with_values(tf.gather(self._ids, found.values))


class Unigram(tf.Module):
    """Viterbi's best cut, in float64: SentencePiece's float32 breaks ties differently."""

    def __init__(self, model: dict[str, Any], prefix: str) -> None:
        super().__init__()
        pieces, scores = zip(*model["vocab"], strict=True)
        self._prefix, self._unknown = prefix, model["unk_id"]
        self._longest = max(map(len, pieces))
        self._table = lookup_table({piece: number for number, piece in enumerate(pieces)}, -1)
        self._scores = tf.constant([*scores, min(scores) - _UNKNOWN_PENALTY, -np.inf], tf.float64)
        self._size = len(pieces)

    def __call__(self, texts: tf.Tensor) -> tf.RaggedTensor:
        distinct, word_of = tf.unique(self._prefix + texts)
        characters = tf.strings.unicode_split(distinct, "UTF-8")
        starts, lengths = characters.row_starts(), characters.row_lengths()
        ids, scores = self._pieces_ending_at(characters)
        spans = tf.range(self._longest, 0, -1, tf.int64)

        def advance(place: Any, best: Any, choices: Any) -> tuple:
            ends = tf.boolean_mask(starts + place, lengths > place)[:, None]
            before = tf.where(spans <= place, tf.gather(best, tf.maximum(ends - spans, 0)), 0)
            totals = before + tf.gather(scores, ends[:, 0])
            top = tf.reduce_max(totals, axis=1)
            longest = tf.reduce_max(tf.where(totals == top[:, None], spans, 0), axis=1)
            update = tf.tensor_scatter_nd_update
            return place + 1, update(best, ends, top), update(choices, ends, longest)

        zeros = tf.zeros_like(characters.values, tf.int64)
        _, _, choices = tf.while_loop(
            lambda place, *_: tf.reduce_any(lengths > place),
            advance,
            (tf.constant(0, tf.int64), tf.cast(zeros, tf.float64), zeros),
        )

        def retreat(left: Any, marks: Any) -> tuple:
            ends = tf.maximum(starts + left - 1, starts)
            marks = tf.tensor_scatter_nd_max(marks, ends[:, None], tf.sign(left))
            return left - tf.sign(left) * tf.gather(choices, ends), marks

        _, is_end = tf.while_loop(
            lambda left, _: tf.reduce_any(left > 0), retreat, (lengths, zeros)
        )
        chosen = tf.gather(ids, self._longest - choices, batch_dims=1)
        chosen = tf.where(chosen < 0, tf.constant(self._unknown, tf.int64), chosen)
        cut = tf.ragged.boolean_mask(
            characters.with_values(chosen), characters.with_values(is_end > 0)
        )
        # A run of unknown characters is one token. A word's first piece is never unknown.
        is_unknown = cut.values == self._unknown
        repeats = is_unknown & tf.roll(is_unknown, 1, 0)
        cut = tf.ragged.boolean_mask(tf.cast(cut, tf.int32), cut.with_values(~repeats))
        return tf.gather(cut, word_of)

    def _pieces_ending_at(self, characters: tf.RaggedTensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Ids and scores, `[character, span]`, longest span first."""
        place = tf.ragged.range(characters.row_lengths()).values
        piece, ids = characters.values, []
        for span in range(1, self._longest + 1):
            ids.append(tf.where(place >= span - 1, self._table.lookup(piece), -1))
            piece = tf.roll(characters.values, span, 0) + piece
        found = tf.stack(ids[::-1], axis=1)
        fallback = [self._size + 1] * (self._longest - 1) + [self._size]
        return found, tf.gather(self._scores, tf.where(found < 0, np.array(fallback), found))


class GraphTokenizer(tf.Module):
    def __init__(self, feature: Text, bundle: bundles.Bundle) -> None:
        super().__init__()
        facts = bundles.facts_of(bundle)
        self._template = template.template_for(facts, len(feature.columns))
        self._max_length, self._keep = feature.max_length or 0, feature.truncate
        self._pad_id = feature.pad_id
        self._pieces: WordPiece | Unigram | None = None
        refusal = UserError(
            f"The tokenizer {feature.tokenizer!r} cannot be matched exactly inside a graph, so a "
            "SavedModel would give other predictions. Use --format keras or transformers."
        )
        if facts["engine"] != bundles.CHARACTERS and not self._build(bundle):
            raise refusal
        expected = encoder.Encoder(bundle).plain_ids(pa.array(_PROBES, pa.large_string()))
        if self.plain_ids(tf.constant(_PROBES)).to_list() != expected.to_pylist():
            raise refusal

    def _build(self, bundle: bundles.Bundle) -> bool:
        if "tokenizer.json" not in bundle:
            return False
        backend, model = encoder.backend_of(bundle), json.loads(bundle["tokenizer.json"])["model"]
        added = backend.get_added_tokens_decoder()
        if not words.splits_at_spaces(backend) or any(
            token.normalized or token.single_word for token in added.values()
        ):
            return False
        last = words.stages(backend.pre_tokenizer)[-1]
        match last["type"], model["type"]:
            case "BertPreTokenizer", "WordPiece":
                self._normalize = Normalizer(backend.normalizer, backend.pre_tokenizer, False)
                self._pieces = WordPiece(model)
            case "Metaspace", "Unigram" if not model.get("byte_fallback"):
                self._normalize = Normalizer(
                    backend.normalizer, pre_tokenizers.WhitespaceSplit(), True
                )
                self._pieces = Unigram(model, last["replacement"])
            case _:
                return False
        specials = {token.content: number for number, token in added.items()}
        self._specials = lookup_table(specials, -1)
        self._pattern = "|".join(map(re.escape, sorted(specials, key=len, reverse=True)))
        return True

    def plain_ids(self, texts: tf.Tensor) -> tf.RaggedTensor:
        if self._pieces is None:
            data = tf.strings.bytes_split(texts)
            values = tf.cast(tf.io.decode_raw(data.values, tf.uint8, fixed_length=1), tf.int32)
            return data.with_values(values[:, 0] + bundles.FIRST_BYTE_ID)
        # Special tokens that are typed in the text count as such, and are not normalized.
        # They are set off with a byte that UTF-8 never uses.
        valid = tf.strings.unicode_transcode(texts, "UTF-8", "UTF-8")
        marked = tf.strings.regex_replace(valid, self._pattern, b"\xff\\0\xff")
        stretches = tf.strings.split(marked, b"\xff")
        special = tf.cast(self._specials.lookup(stretches.values), tf.int32)
        spaced = self._normalize(tf.where(special < 0, stretches.values, ""))
        cut = tf.strings.split(spaced, " ")
        cut = tf.ragged.boolean_mask(cut, cut != "")
        ids = cut.with_values(self._pieces(cut.values)).merge_dims(1, 2)
        ids = tf.concat([ids, tf.ragged.boolean_mask(special[:, None], special[:, None] >= 0)], 1)
        return stretches.with_values(ids).merge_dims(1, 2)

    def __call__(self, *columns: tf.Tensor) -> dict[str, tf.Tensor]:
        texts = [self.plain_ids(column) for column in columns]
        specials = list(self._template["specials"])
        room = tf.constant(self._max_length - sum(map(len, specials)), tf.int64)
        kept = template.kept_lengths([text.row_lengths() for text in texts], room, tf)

        def in_every_row(values: Any) -> tf.RaggedTensor:
            tiled = tf.tile(tf.constant([list(values)], tf.int32), [tf.size(columns[0]), 1])
            return tf.RaggedTensor.from_tensor(tiled)

        parts = [in_every_row(specials[0])]
        for text, count, after in zip(texts, kept, specials[1:], strict=True):
            place, head = (
                tf.ragged.range(text.row_lengths()),
                template.head_length(count, self._keep),
            )
            tail_start = text.row_lengths() - count + head
            is_kept = (place < head[:, None]) | (place >= tail_start[:, None])
            parts += [tf.ragged.boolean_mask(text, is_kept), in_every_row(after)]
        ids = tf.concat(parts, axis=1)
        inputs = {
            "input_ids": ids.to_tensor(self._pad_id),
            "attention_mask": tf.ones_like(ids).to_tensor(),
        }
        if len(columns) > 1:
            types = [
                part * 0 + kind if isinstance(kind, int) else in_every_row(kind)
                for part, kind in zip(parts, self._template["types"], strict=True)
            ]
            inputs["token_type_ids"] = tf.concat(types, axis=1).to_tensor()
        return inputs
