"""A reader never mixes two datasets, whichever of its files are replaced."""

import shutil

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError
from tfpipe.shards import index
from tfpipe.training import loop

FEATURES = {"x": {"kind": "array", "columns": ["a", "b"]}, "y": "label"}
STOPPED = "does not read as it did when the shards were opened"


def convert(folder, names):
    """The two spellings give files of the same sizes, with the classes' numbers swapped."""
    a = np.arange(300) % 2
    support.convert(folder, pd.DataFrame({"a": a, "b": 0, "y": np.take(names, a)}), FEATURES)
    return folder / "shards"


def test_checks_are_tensorflows_fingerprints():
    contents = [np.random.default_rng(n).bytes(n * n) for n in range(70)]
    expected = tf.fingerprint(contents).numpy().view("<i4")[:, 0]
    assert index.checks_of(contents).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("train-00000-of-00001.tfrecord", {}),
        ("train.index", {"features": "y"}),
        ("train.by-class.index", {"balance": "y"}),
    ],
)
def test_one_replaced_file_stops_the_stream(tmp_path, name, options):
    shards, other = convert(tmp_path, ["cat", "dog"]), convert(tmp_path / "b", ["zat", "dog"])
    dataset = tfpipe.load(shards, batch_size=50, **options)
    assert len(list(dataset)) == 6
    assert (shards / name).stat().st_size == (other / name).stat().st_size
    shutil.copy(other / name, shards / name)
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{STOPPED}.*{name}"):
        list(dataset)


def test_the_same_data_converted_again_reads_on(tmp_path):
    dataset = tfpipe.load(shards := convert(tmp_path, ["cat", "dog"]), batch_size=50, epochs=1)
    expected = support.row_ids(dataset)
    shutil.rmtree(shards)
    convert(tmp_path, ["cat", "dog"])
    assert support.row_ids(dataset) == expected


def test_an_adopted_file_that_is_written_again_stops_the_stream(tmp_path):
    def write(first):
        with tf.io.TFRecordWriter(str(tmp_path / "part")) as writer:
            for number in range(20):
                example = tf.train.Example()
                example.features.feature["x"].float_list.value.append(first + number)
                writer.write(example.SerializeToString())

    write(0)
    assert tfpipe.adopt(tmp_path / "part", tmp_path / "shards").all_files()[0].is_adopted
    assert [row["x"] for row in support.loaded_rows(tmp_path / "shards")] == list(range(20))
    write(1)
    with pytest.raises(tf.errors.InvalidArgumentError, match=STOPPED):
        support.loaded_rows(tmp_path / "shards")


def test_format_1_shards_stop_when_converted_again(tmp_path):
    folder = shutil.copytree(support.FIXTURES / "format-1-own-model", tmp_path / "old")
    dataset = tfpipe.load(folder / "shards", batch_size=8, epochs=1)
    assert len(list(dataset)) == 6
    # Their records and pages carry no mark, so the manifest alone must tell.
    manifest = folder / "shards" / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"1"', '"2"'))
    with pytest.raises(tf.errors.InvalidArgumentError, match=f"{STOPPED}.*manifest.json"):
        list(dataset)


def test_a_training_says_that_its_shards_were_converted_again(tmp_path, monkeypatch):
    shards, after_update = convert(tmp_path, ["cat", "dog"]), loop.Loop._after_update

    def convert_again(self, ends_epoch):
        convert(tmp_path, ["zat", "dog"])
        after_update(self, ends_epoch)

    monkeypatch.setattr(loop.Loop, "_after_update", convert_again)
    with pytest.raises(UserError, match="were converted again"):
        tfpipe.train(shards, tmp_path / "run", model="own_models:dense", target="y", epochs=20)
    assert not (tmp_path / "run" / "metrics.json").exists()
