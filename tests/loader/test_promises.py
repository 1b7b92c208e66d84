"""Each loader promise, over random sizes, shares, shard counts, host counts and start steps."""

import itertools
import math
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe.loader import drawing, plan
from tfpipe.shards import index

FEATURES = {"ids": "tokens", "y": "label", "z": "label"}


def make(folder, labels, seed=0, **options):
    """Row n holds the token n + 1, repeated."""
    rng = np.random.default_rng(seed)
    lengths = np.minimum(1 + rng.geometric(0.06, len(labels)), 60)
    ids = [[n + 1] * length for n, length in enumerate(lengths)]
    frame = pd.DataFrame(
        {"ids": ids, "y": labels, "z": rng.choice(3, len(labels), p=[0.7, 0.2, 0.1])}
    )
    support.convert(folder, frame, FEATURES, **options)
    return folder / "shards", frame


def batches_of(shards, **options):
    return list(tfpipe.load(shards, **options).as_numpy_iterator())


@pytest.mark.parametrize("seed", range(10))
def test_random_streams_keep_the_promises(tmp_path, monkeypatch, seed):
    rng = np.random.default_rng(seed)
    rows = [1, 3, 700, 450, 999, 64, 18, 1500, 333, 801][seed]
    hosts = [2, 3, 2, 2, 3, 2, 3, 2, 2, 2][seed]
    labels = np.sort(rng.choice(4, rows, p=rng.dirichlet([0.7] * 4)))
    compression = "gzip" if seed % 3 == 2 else None
    shards, frame = make(
        tmp_path,
        labels,
        seed,
        shard_size=int(rng.choice([3000, 10**6])),
        compression=compression,
        rare_share=0 if compression else 0.3,
    )
    monkeypatch.setattr(index, "WINDOW_ROWS", int(rng.integers(50, 300)))
    monkeypatch.setattr(plan, "BLOCK_BYTES", int(rng.integers(100, 3000)))
    classes, counts = np.unique(labels, return_counts=True)
    shares = rng.dirichlet([3] * len(classes))
    balance = tfpipe.Balance("y", shares.tolist()) if seed % 2 else None
    options = {
        "batch_size": hosts * int(rng.integers(1, 9)),
        "balance": balance,
        "seed": seed,
        "epochs": 4,
    }

    dataset = tfpipe.load(shards, **options)
    whole = list(dataset.as_numpy_iterator())
    assert len(whole) == dataset.cardinality() == 4 * -(-rows // options["batch_size"])
    assert support.row_ids(dataset) == [batch["row_id"].tolist() for batch in whole]
    assert len({batch["ids"]["input_ids"].shape for batch in whole}) <= 8
    for batch in whole:
        real = batch["row_id"] >= 0
        assert (batch["sample_weight"] == real).all()
        assert (classes[batch["y"][real]] == labels[batch["row_id"][real]]).all()
        assert (
            batch["ids"]["input_ids"]
            == batch["ids"]["attention_mask"] * (batch["row_id"][:, None] + 1)
        ).all()
        assert batch["ids"]["attention_mask"].sum(1)[real].tolist() == list(
            map(len, frame.ids[batch["row_id"][real]])
        )

    epochs = np.stack([batch["row_id"] for batch in whole]).reshape(4, -1)
    uses = np.zeros(rows, int)
    for number, epoch in enumerate(epochs, 1):
        assert (epoch >= 0).sum() == rows
        uses += np.bincount(epoch[epoch >= 0], minlength=rows)
        for label, share, count in zip(classes, shares, counts, strict=True):
            own = uses[labels == label]
            assert own.max() - own.min() <= 1
            if balance:
                assert abs(own.sum() - number * rows * share) < 1.001
                assert own.min() >= (number >= np.ceil(count / rows / share))
            else:
                assert own.min() == number
    assert rows < 18 or len({tuple(epoch) for epoch in epochs}) == 4

    # Resumed, and on other hosts: still the very same global batches.
    start = int(rng.integers(0, len(whole)))
    parts = [
        batches_of(shards, **options, start_step=start, host_index=n, host_count=hosts)
        for n in range(hosts)
    ]
    for expected, *pieces in zip(whole[start:], *parts, strict=True):
        assert len({piece["ids"]["input_ids"].shape for piece in pieces}) == 1
        joined = tf.nest.map_structure(lambda *each: np.concatenate(each), *pieces)
        tf.nest.map_structure(np.testing.assert_array_equal, joined, expected)


def test_a_token_budget_fills_short_buckets_and_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "WINDOW_ROWS", 300)
    shards, _ = make(tmp_path, [0] * 1000)
    options = {"batch_tokens": 256, "buckets": [8, 16, 64], "epochs": 2}
    whole = batches_of(shards, **options)
    assert {batch["ids"]["input_ids"].shape for batch in whole} == {(32, 8), (16, 16), (4, 64)}
    ids = [batch["row_id"].tolist() for batch in whole]
    assert Counter(n for batch in ids for n in batch if n >= 0) == dict.fromkeys(range(1000), 2)
    assert support.row_ids(tfpipe.load(shards, **options, start_step=len(ids) - 50)) == ids[-50:]


def test_an_input_context_gives_each_replica_its_slice(tmp_path):
    shards, _ = make(tmp_path, [0] * 50)
    whole = support.row_ids(tfpipe.load(shards, batch_size=12))
    context = tf.distribute.InputContext(2, 1, 4)
    found = support.row_ids(tfpipe.load(shards, batch_size=12, input_context=context))
    assert found == [batch[start : start + 3] for batch in whole for start in (6, 9)]


@pytest.mark.parametrize("rows", [1, 150])
def test_single_examples_split_among_hosts_and_resume(tmp_path, rows):
    shards, frame = make(tmp_path, [0] * rows)
    hosts = [batches_of(shards, epochs=2, host_index=n, host_count=2) for n in range(2)]
    assert Counter(row["row_id"] for host in hosts for row in host) == dict.fromkeys(range(rows), 2)
    assert all(row["ids"]["input_ids"].tolist() == frame.ids[row["row_id"]] for row in hosts[1])
    start = len(hosts[0]) * 3 // 4
    endless = tfpipe.load(shards, epochs=None, host_count=2, start_step=start)
    expected = [row["row_id"] for row in hosts[0][start:]]
    assert support.row_ids(endless.take(len(expected) or 1)) == expected


def test_unpadded_batches_hold_only_real_rows(tmp_path):
    shards, _ = make(tmp_path, [0] * 50)
    assert list(
        map(len, support.row_ids(tfpipe.load(shards, batch_size=16, pad_batches=False)))
    ) == [16, 16, 16, 2]


def test_each_host_reads_about_its_share(tmp_path):
    def bytes_read():
        with open("/proc/self/io") as file:
            return int(file.readline().split()[1])

    frame = pd.DataFrame({"ids": [[n % 99 + 1] * (300 + n % 500) for n in range(20_000)]})
    size = support.convert(tmp_path, frame, {"ids": "tokens"}).splits["train"].record_bytes
    dataset = tfpipe.load(tmp_path / "shards", batch_size=64, host_index=1, host_count=4)
    before = bytes_read()
    assert sum(map(len, support.row_ids(dataset))) == 5008
    assert 0.25 < (bytes_read() - before) / size < 0.45


def test_blocks_are_permuted_whole():
    rng = np.random.default_rng(0)
    assert all((prime % np.arange(2, 46_400)).all() for prime in drawing._primes())
    for rows, block, key, first in rng.integers(1, [3000, 60, 2**31, 2**31], (50, 4)):
        moved = drawing.shuffle_blocks(tf.range(rows), rows, int(block), key, first).numpy()
        assert sorted(moved) == list(range(rows))
        assert (moved % block == np.arange(rows) % block).all()


@pytest.mark.parametrize("balance", [None, "y"])
def test_batches_mix_as_well_as_with_a_shuffle_buffer_of_2000(tmp_path, monkeypatch, balance):
    """With the rows in a window, a block and a shard that pictures of 80 KB have."""
    rows = 48_000
    table = pd.DataFrame({"y": np.random.default_rng(0).random(rows) < 0.05})
    size = support.convert(tmp_path, table, {"y": "label"}).splits["train"].record_bytes / rows
    support.convert(tmp_path, table, {"y": "label"}, shard_size=int(size * 1600))
    monkeypatch.setattr(index, "WINDOW_BYTES", int(index.WINDOW_BYTES * size / 80e3))
    monkeypatch.setattr(plan, "BLOCK_BYTES", int(plan.BLOCK_BYTES * size / 80e3))
    ours = tfpipe.load(tmp_path / "shards", batch_size=64, balance=balance)
    files = tf.data.Dataset.list_files(str(tmp_path / "shards" / "*.tfrecord"), seed=0)
    stock = files.interleave(tf.data.TFRecordDataset, 8).shuffle(2000, seed=0).batch(64)
    stock = stock.map(
        lambda r: tf.io.parse_example(r, {"row_id": tf.io.FixedLenFeature([], tf.int64)})
    )

    def meeting_again(dataset):
        """How often two common rows of one batch share one in the next epoch, if both are in it."""
        batch_of = np.full((6, rows), -1)
        for epoch in batch_of:
            for number, ids in enumerate(support.row_ids(dataset)):
                epoch[ids] = number
        pairs = again = 0
        for one, two in itertools.combinations(batch_of[:, ~table.y], 2):
            both = (one >= 0) & (two >= 0)
            pairs += math.fsum(n * (n - 1) for n in Counter(one[both]).values())
            again += math.fsum(n * (n - 1) for n in Counter((one * rows + two)[both]).values())
        return again / pairs

    assert meeting_again(ours) < 1.1 * meeting_again(stock)


def test_the_graph_runs_alone_in_another_process(tmp_path):
    sizes = []
    for rows in (2000, 40_000):
        shards, _ = make(tmp_path / str(rows), np.arange(rows) % 7 == 0)
        dataset = tfpipe.load(shards, batch_size=8, balance=["y", "z"]).take(20)
        graph = dataset._as_serialized_graph().numpy()
        sizes.append(len(graph))
    assert sizes[1] < 1.05 * sizes[0]
    assert b"PyFunc" not in graph
    (tmp_path / "graph").write_bytes(
        tf.raw_ops.DatasetToGraphV2(
            input_dataset=dataset.map(lambda b: b["row_id"])._variant_tensor
        ).numpy()
    )
    program = (
        "import sys, tensorflow as tf;"
        "variant = tf.raw_ops.DatasetFromGraph(graph_def=open(sys.argv[1], 'rb').read());"
        "dataset = tf.data.experimental.from_variant(variant, tf.TensorSpec([8], tf.int64));"
        "print([batch.tolist() for batch in dataset.as_numpy_iterator()])"
    )
    assert support.run_python(program, tmp_path / "graph") == support.row_ids(dataset)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_damaged_shard_is_named(tmp_path, compression):
    shards, _ = make(tmp_path, [0] * 900, shard_size="30kB", compression=compression)
    dataset = tfpipe.load(shards, batch_size=8)
    path = sorted(shards.glob("*.tfrecord*"))[1]
    content = path.read_bytes()
    middle = len(content) // 2
    flipped = content[:middle] + bytes([content[middle] ^ 4]) + content[middle + 1 :]
    for damaged in (flipped, content[:middle], None):
        path.write_bytes(damaged) if damaged else path.unlink()
        with pytest.raises(tf.errors.InvalidArgumentError, match=path.name):
            list(dataset)
        if damaged is not flipped:
            with pytest.raises(tfpipe.UserError, match=path.name):
                tfpipe.load(shards)


def test_loading_imports_neither_transformers_nor_the_trainer(reviews):
    program = (
        "import json, sys, tfpipe; next(iter(tfpipe.load(sys.argv[1], batch_size=4)));"
        "names = {'transformers', 'tfpipe.training', 'tfpipe.models'};"
        "print(json.dumps(sorted(names & set(sys.modules))))"
    )
    assert support.run_python(program, reviews / "shards") == []


def test_automatic_buckets_are_mostly_real_tokens(data, tmp_path):
    text = {"kind": "text", "tokenizer": "FacebookAI/xlm-roberta-base", "max_length": 224}
    support.convert(
        tmp_path, str(data / "jigsaw_multilingual/validation.csv"), {"comment_text": text}
    )
    masks = [
        b["comment_text"]["attention_mask"] for b in batches_of(tmp_path / "shards", batch_size=64)
    ]
    assert len({mask.shape for mask in masks}) <= 8
    assert sum(mask.sum() for mask in masks) / sum(mask.size for mask in masks) >= 0.85
