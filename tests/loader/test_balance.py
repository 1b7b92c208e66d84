import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import Balance, UserError
from tfpipe.loader import balance as balancing


def drawn(folder, frame, balance, epochs=1, batch_size=64, kind="label"):
    """The source rows of each epoch."""
    support.convert(folder, frame, dict.fromkeys(frame.columns, kind))
    dataset = tfpipe.load(folder / "shards", batch_size=batch_size, balance=balance, epochs=epochs)
    ids = np.array(support.row_ids(dataset)).reshape(epochs, -1)
    return [frame.iloc[epoch[epoch >= 0]] for epoch in ids]


def labels(*counts):
    return pd.DataFrame({"y": np.repeat(np.arange(len(counts)), counts)})


@pytest.mark.parametrize(
    ("counts", "balance", "epochs", "expected"),
    [
        ((15, 3), "y", 10, [0.5, 0.5]),
        ((15, 3), Balance("y", {0: 0.7, 1: 0.3}), 20, [0.7, 0.3]),
        ((15, 5), Balance("y", pd.Series({1: 3, 0: 1})), 1, [0.25, 0.75]),
        ((999, 1), "y", 1, [0.5, 0.5]),
        ((900, 100), Balance("y", temperature=2), 1, [0.75, 0.25]),
        ((890, 100, 10), Balance("y", max_repeats=4), 1, [0.56, 0.4, 0.04]),
        ((50, 30, 20), Balance("y", [1, 0, 3]), 1, [0.25, 0, 0.75]),
    ],
)
def test_classes_come_at_their_target_shares(tmp_path, counts, balance, epochs, expected):
    rows = pd.concat(drawn(tmp_path, labels(*counts), balance, epochs))
    np.testing.assert_allclose(np.bincount(rows.y) / len(rows), expected, atol=0.005)


def test_a_thousand_classes(tmp_path):
    frame = labels(*(1 + 3000 // np.arange(1, 1001)))
    (rows,) = drawn(tmp_path, frame, "y")
    assert np.ptp(np.bincount(rows.y, minlength=1000)) <= 1
    assert rows.y[:2000].nunique() > 800


def test_shares_ramp_from_natural_to_even(tmp_path):
    epochs = drawn(tmp_path, labels(900, 100), Balance("y", ramp_epochs=4), 6)
    assert [rows.y.sum() for rows in epochs] == [100, 200, 300, 400, 500, 500]


def test_shares_fade_from_even_to_natural(tmp_path):
    epochs = drawn(tmp_path, labels(900, 100), Balance("y", fade_epochs=2), 4)
    assert [rows.y.sum() for rows in epochs] == [500, 300, 100, 100]


def test_several_features_ignore_empty_cells(tmp_path):
    frame = pd.DataFrame(
        [(0, "en")] * 500 + [(1, "en")] * 70 + [(0, "tr")] * 30, columns=["y", "lang"]
    )
    assert drawn(tmp_path, frame, ["y", "lang"])[0].value_counts().tolist() == [200] * 3


def test_balancing_one_feature_leaves_another_mixed(tmp_path):
    frame = labels(1900, 100).assign(lang=["en", "en", "en", "tr"] * 500)
    (rows,) = drawn(tmp_path, frame, "y")
    assert (rows[rows.y == 0].lang == "tr").mean() == pytest.approx(0.25, abs=0.005)


def test_a_multilabel_row_counts_as_its_rarest_label(tmp_path):
    frame = pd.DataFrame({"y": ["a"] * 60 + ["a,b"] * 5 + ["b"] * 5 + [""] * 20})
    counts = drawn(tmp_path, frame, "y", kind="multilabel")[0].y.value_counts()
    assert counts.to_dict() == {"a": 30, "": 30, "a,b": 15, "b": 15}


def test_copies_of_a_row_stay_out_of_each_others_batches(tmp_path):
    rng = np.random.default_rng(0)
    frame = labels(19_000, 1000).assign(ids=[[1] * n for n in rng.integers(1, 100, 20_000)])
    support.convert(tmp_path, frame, {"y": "label", "ids": "tokens"})
    batches = support.row_ids(tfpipe.load(tmp_path / "shards", batch_size=64, balance="y"))[:-1]
    assert 1 - np.mean([len(set(batch)) for batch in batches]) / 64 < 0.02


@pytest.mark.parametrize("seed", range(150))
def test_quotas_fill_epochs_respect_the_cap_and_reach_every_row(seed):
    rng = np.random.default_rng(seed)
    counts = rng.geometric(rng.choice([0.5, 0.1, 0.001], rng.integers(2, 40)))
    weights = rng.choice([1, 2, 3], len(counts)) ** float(seed % 2)
    cap = [None, 2, 10][seed % 3]
    quotas = balancing._quotas(counts, weights, Balance("y", max_repeats=cap))
    assert (quotas.sum(axis=1) == counts.sum()).all()
    assert cap is None or (quotas <= cap * counts).all()
    target = balancing._capped(weights, counts * float(cap or counts.sum()), counts.sum())
    turns = np.ceil(counts / target - 1e-9).astype(int)
    assert (np.cumsum(quotas, axis=0)[turns - 1, range(len(counts))] >= counts).all()


def test_the_stock_operator_agrees_with_the_loader(tmp_path, capfd):
    frame = labels(700, 250, 50)
    (rows,) = drawn(tmp_path, frame, Balance("y", [2, 1, 1]))
    source = tf.data.Dataset.from_tensor_slices((frame.index, frame.y))
    ids, classes = next(iter(tfpipe.rebalance(source, lambda _, y: y, [2, 1, 1]).batch(3000)))
    np.testing.assert_allclose(np.bincount(classes) / 3000, np.bincount(rows.y) / 1000, atol=0.03)
    assert frame.y[ids.numpy()].tolist() == classes.numpy().tolist()
    assert "rejected" not in capfd.readouterr().err


def test_the_stock_buckets_pad_to_exactly_their_widths():
    source = tf.data.Dataset.range(1, 17).map(lambda n: {"ids": tf.ones([n], tf.int32)})
    batches = [
        batch["ids"] for batch in tfpipe.bucket(source, "ids", [8, 16], 4).as_numpy_iterator()
    ]
    assert [batch.shape for batch in batches] == [(4, 8), (4, 8), (4, 16), (4, 16)]
    assert np.concatenate([batch.sum(1) for batch in batches]).tolist() == list(range(1, 17))
    with pytest.raises(tf.errors.InvalidArgumentError, match="longer than all"):
        list(tfpipe.bucket(source, "ids", [8], 4))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"balance": "toxc"}, "Did you mean 'toxic'"),
        ({"balance": Balance("lang", {"en": 1, "it": 1})}, "leaves out 'tr'"),
        ({"split": "valid"}, "Did you mean 'validation'"),
        ({"batch_size": 5, "host_count": 2}, "multiple of"),
        ({"batch_size": 4, "buckets": [8]}, "up to 20 tokens"),
        ({"fold": 2}, "Unknown fold"),
        ({"split": "test", "features": ["toxic"]}, "feature of split 'test'"),
    ],
)
def test_a_mistake_is_named(reviews, options, message):
    with pytest.raises(UserError, match=message):
        tfpipe.load(reviews / "shards", **options)
