"""The loader's own stages and iterator, beside TensorFlow's."""

import numpy as np
import pytest
import tensorflow as tf

import tfpipe
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.graphs import count_below


def same(ours, theirs):
    assert list(map(type, tf.nest.flatten(ours))) == list(map(type, tf.nest.flatten(theirs)))
    tf.nest.map_structure(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.parametrize(
    "options", [{"features": ["id", "text"]}, {"batch_size": 16, "supervised": ("text", "toxic")}]
)
def test_a_loop_gets_what_tensorflows_own_iterator_gives(reviews, options):
    dataset = tfpipe.load(reviews / "shards", epochs=1, **options)
    ours, theirs = list(dataset), list(dataset.take(-1))
    assert len(dataset) == len(ours) > 10
    same(ours, theirs)

    rows = iter(dataset)
    assert isinstance(rows, tf.data.Iterator)
    in_a_graph = tf.function(lambda given: next(given))
    same([next(rows), rows.get_next(), in_a_graph(rows), next(rows)], theirs[:4])
    assert tf.function(lambda: sum_of_ones(dataset))() == len(theirs)


def sum_of_ones(dataset):
    count = 0
    for _ in dataset:
        count += 1
    return count


def test_no_stream_has_a_tuner_to_wait_for_when_it_is_freed(reviews):
    for options in ({}, {"batch_tokens": 256, "epochs": None}):
        later = tfpipe.load(reviews / "shards", **options).prefetch(1)
        assert later.options().autotune.enabled is False


def test_lean_operators_equal_the_usual_ones():
    rng = np.random.default_rng(0)
    for size in (0, 1, 7, 300):
        ascending, values = np.sort(rng.integers(0, 20, size)), rng.integers(-2, 23, 50)
        np.testing.assert_array_equal(
            count_below(ascending, values), np.searchsorted(ascending, values)
        )
        randomness = Randomness(int(rng.integers(2**32)), shuffle=True)
        seed = tf.constant([randomness.key(3), size], tf.int64)
        np.testing.assert_array_equal(
            randomness.integers(3, size, 9),
            tf.random.stateless_uniform([9], seed, 0, 2**31, tf.int64, alg="philox"),
        )
