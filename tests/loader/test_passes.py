"""Each pass is a new epoch, and views read side by side agree."""

import keras
import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe.backends.tensorflow import strategies
from tfpipe.shards import index


def make(folder, rows):
    rng = np.random.default_rng(rows)
    frame = pd.DataFrame(
        {
            "ids": [[1] * n for n in rng.integers(1, 30, rows)],
            "n": range(rows),
            "y": np.arange(rows) % 10 == 0,
        }
    )
    support.convert(folder, frame, {"ids": "tokens", "n": "number", "y": "label"})
    return folder / "shards"


@pytest.mark.parametrize("seed", range(9))
def test_passes_give_the_epochs_of_one_long_stream(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    monkeypatch.setattr(index, "WINDOW_ROWS", int(rng.integers(60, 400)))
    shards = make(tmp_path, int(rng.integers(20, 300)))
    options = [{"batch_size": 16}, {"batch_tokens": 256}, {}][seed % 3]
    options |= {"balance": "y" if seed % 2 else None, "seed": seed, "host_count": 1 + seed % 2}
    whole = support.row_ids(tfpipe.load(shards, epochs=4, **options))
    start = int(rng.integers(0, len(whole) // 2)) * (seed >= 3)
    dataset, found = tfpipe.load(shards, start_step=start, **options), []
    while len(found) < len(whole) - start:
        first, second = zip(*zip(dataset, dataset.prefetch(999), strict=True), strict=True)
        assert [b["row_id"].numpy().tolist() for b in first] == [
            b["row_id"].numpy().tolist() for b in second
        ]
        found += [batch["row_id"].numpy().tolist() for batch in first]
    assert found == whole[start:]


def test_a_peek_moves_nothing_and_one_batch_views_agree(tmp_path):
    shards = make(tmp_path, 40)
    dataset = tfpipe.load(shards, batch_size=16)
    assert dataset.cardinality() == 3
    peeks = [support.row_ids(dataset.take(2)) for _ in range(2)]
    assert peeks[0] == peeks[1] == support.row_ids(dataset)[:2] != support.row_ids(dataset)[:2]

    whole = tfpipe.load(shards, batch_size=40)
    views = tf.data.Dataset.zip(whole.map(lambda b: b["n"]), whole.map(lambda b: b["row_id"]))
    passes = [next(views.as_numpy_iterator()) for _ in range(5)]
    assert all((numbers == row_ids).all() for numbers, row_ids in passes)
    assert len({tuple(row_ids) for _, row_ids in passes}) == 5


@pytest.mark.parametrize("options", [{"epochs": 1}, {"shuffle": False}])
def test_counted_and_unshuffled_passes_repeat(tmp_path, options):
    dataset = tfpipe.load(make(tmp_path, 40), batch_size=8, balance="y", **options)
    assert support.row_ids(dataset) == support.row_ids(dataset)


class Tally(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.uses = self.add_weight((1000,), "zeros", trainable=False, aggregation="sum")

    def call(self, n):
        self.uses.assign_add(keras.ops.sum(keras.ops.one_hot(tf.cast(n, "int32"), 1000), 0))
        return n[:, None]


@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("batches", [{"batch_size": 50}, {"batch_tokens": 512}, {}])
def test_fit_sees_every_row_of_a_balanced_set(tmp_path, batches):
    dataset = tfpipe.load(make(tmp_path, 1000), balance="y", **batches)
    if not batches:
        dataset = dataset.map(lambda row: {key: row[key] for key in "ny"}).batch(32, True)
    model = keras.Sequential([keras.Input(()), tally := Tally(), keras.layers.Dense(2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), jit_compile=False)
    model.fit(dataset.map(lambda b: (b["n"], b["y"])), epochs=4, verbose=0, shuffle=False)
    assert tally.uses.numpy().min() >= 1


def test_passes_advance_under_a_strategy(tmp_path):
    shards = make(tmp_path, 48)
    strategy = strategies.make("mirrored")
    with strategy.scope():
        distributed = strategy.distribute_datasets_from_function(
            lambda context: tfpipe.load(shards, batch_size=16, input_context=context)
        )
    found = [
        strategy.gather(batch["row_id"], 0).numpy().tolist()
        for _ in range(2)
        for batch in distributed
    ]
    assert found == support.row_ids(tfpipe.load(shards, batch_size=16, epochs=2))


def test_views_of_the_stock_rebalancing_agree():
    source = tf.data.Dataset.range(100).map(lambda n: (n, n // 90))
    balanced = tfpipe.rebalance(source, 1, seed=3)
    views = tf.data.Dataset.zip(balanced.map(lambda n, _: n), balanced.map(lambda _, y: y))
    numbers, labels = next(views.batch(2000).as_numpy_iterator())
    assert (numbers // 90 == labels).all()
    assert len(set(numbers)) == 100
    assert next(views.batch(2000).as_numpy_iterator())[0].tolist() == numbers.tolist()
