"""The shuffle's work grows with the data, and does not change what it writes."""

import errno

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe.converter import shuffling
from tfpipe.plumbing import storage

FEATURES = {"n": {"kind": "number", "dtype": "int64"}, "y": "label"}


def convert(folder, chunks, **options):
    """About as many shards as chunks."""
    (folder / "in").mkdir(parents=True, exist_ok=True)
    for number in range(chunks):
        rows = range(200 * number, 200 * number + 200)
        table = "n,y\n" + "".join(f"{n},{int(n % 10 == 0)}\n" for n in rows)
        (folder / "in" / f"{number:04d}.csv").write_text(table)
    spec = {"holdout": {"validation": 0.2}}
    support.convert(
        folder, "in/*.csv", FEATURES, spec=spec, shard_size="13kB", workers=1, **options
    )
    return support.contents(folder / "shards")


@pytest.fixture
def opened(monkeypatch):
    """The paths of work files, as they are read. A bundle is about a shard."""
    paths, open_file = [], storage.open_file
    monkeypatch.setattr(shuffling, "BUNDLE_BYTES", 16_000)
    monkeypatch.setattr(
        storage, "open_file", lambda path, **how: paths.append(path) or open_file(path, **how)
    )
    return paths


def test_ten_times_the_data_takes_about_ten_times_the_opens(tmp_path, opened, monkeypatch):
    counts = []
    for chunks in (20, 200):
        found = convert(tmp_path / str(chunks), chunks)
        counts.append(sum(path.endswith(".bin") for path in opened))
        assert any("pass-1" in path for path in opened) == (chunks == 200)
        opened.clear()
    assert counts[1] < 15 * counts[0]
    monkeypatch.setattr(shuffling, "_OPENS_AT_FIRST", 10**6)
    assert convert(tmp_path / "direct", 200) == found
    assert sum(path.endswith(".bin") for path in opened) > 60 * counts[0]


@pytest.mark.parametrize("name", ["pass-0-7.bin", "pass-1-30.bin", "train-00009"])
def test_a_failure_in_any_pass_resumes(tmp_path, opened, monkeypatch, name):
    expected, create = convert(tmp_path / "whole", 80), storage.create

    def create_or_fail(path):
        if name in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        return create(path)

    with monkeypatch.context() as patch:
        patch.setattr(storage, "create", create_or_fail)
        with pytest.raises(OSError, match="No space"):
            convert(tmp_path, 80)
    assert convert(tmp_path, 80) == expected


def test_the_copy_holds_the_rarest_classes_within_its_share(tmp_path):
    y = np.random.default_rng(0).permutation(np.repeat(range(4), [2000, 700, 200, 100]))
    table = pd.DataFrame({"n": range(3000), "y": y})
    options = {"shard_size": "30kB", "spec": {"folds": {"count": 3}}}
    streams = []
    for share, classes in [(0, []), (0.05, [3]), (0.2, [2, 3]), (1, [1, 2, 3])]:
        folder = tmp_path / str(share)
        split = support.convert(folder, table, FEATURES, rare_share=share, **options).splits[
            "train"
        ]
        paths = [str(folder / "shards" / file.path) for file in split.rare_files]
        copied = [
            tf.train.Example.FromString(each).features.feature["n"].int64_list.value[0]
            for path in paths
            for each in tf.data.TFRecordDataset(path).as_numpy_iterator()
        ]
        assert sorted(copied) == np.flatnonzero(np.isin(y, classes)).tolist()
        assert len(support.stored_rows(folder / "shards")) == 3000
        assert tfpipe.verify(folder / "shards") == []
        batches = tfpipe.load(folder / "shards", batch_size=500, balance="y", fold=1)
        streams.append([batch["n"].numpy().tolist() for batch in batches])
    assert streams == [streams[0]] * 4


def test_each_cell_is_spread_evenly_over_the_shards(tmp_path):
    table = pd.DataFrame({"n": range(5000), "y": np.arange(5000) < 500})
    support.convert(tmp_path, table, FEATURES)
    records = tf.data.TFRecordDataset(str(next((tmp_path / "shards").glob("*.tfrecord"))))
    fields = {name: tf.io.FixedLenFeature([], tf.int64) for name in FEATURES}
    stored = tf.io.parse_example(next(iter(records.batch(5000))), fields)
    assert np.abs(np.cumsum(stored["y"]) - np.arange(5000) / 10).max() < 2
    assert abs(np.corrcoef(stored["n"], np.arange(5000))[0, 1]) < 0.05
