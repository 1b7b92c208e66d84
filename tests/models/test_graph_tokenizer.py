import functools

import pyarrow as pa
import pytest
import support
import tensorflow as tf

from tfpipe import UserError
from tfpipe.features.text import Text
from tfpipe.tokenizer import bundle, encoder

pytest.importorskip("tensorflow_text")
from tfpipe.exports.graph_tokenizer import GraphTokenizer

NAMES = [
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "FacebookAI/xlm-roberta-base",
]


@functools.cache
def both(name, columns=("a",), **options):
    feature, _ = Text(name="a", columns=columns, tokenizer=name, **options).prepare("")
    files = bundle.resolve(name)
    return feature, GraphTokenizer(feature, files), encoder.Encoder(files)


def assert_same_ids(name, *columns, **options):
    feature, graph, converter = both(name, tuple("abc"[: len(columns)]), **options)
    arrays = [pa.array(column, pa.large_string()) for column in columns]
    expected = converter(arrays, feature.max_length, feature.truncate)
    found = graph(*map(tf.constant, columns))
    lengths = tf.reduce_sum(found["attention_mask"], 1)
    for key, ids in (("input_ids", expected.ids), ("token_type_ids", expected.type_ids)):
        if ids is not None:
            rows = tf.RaggedTensor.from_tensor(found[key], lengths).to_list()
            differing = [
                t for t, a, b in zip(columns[0], rows, ids.to_pylist(), strict=True) if a != b
            ]
            assert differing == []


@pytest.mark.parametrize("name", NAMES)
def test_ids_equal_the_converters_on_odd_unicode(name):
    assert_same_ids(name, support.odd_texts(5000, 0))
    assert_same_ids(name, [""])


@pytest.mark.parametrize("name", NAMES[::2])
def test_ids_equal_the_converters_on_all_shared_text(name, comments):
    for start in range(0, len(comments), 10_000):
        assert_same_ids(name, comments[start : start + 10_000])


def test_pairs_are_cut_alike():
    pair = support.odd_texts(200, 1), support.odd_texts(200, 2)
    assert_same_ids("characters", *pair, max_length=14, truncate="head_tail")
    assert_same_ids("characters", *pair, support.odd_texts(200, 3), max_length=31)


def test_a_tokenizer_that_cannot_be_matched_is_refused_by_name():
    with pytest.raises(UserError, match="'FacebookAI/roberta-base' cannot be matched"):
        both("FacebookAI/roberta-base")
