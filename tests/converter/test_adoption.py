import io

import numpy as np
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError


def write(path, rows, compression=""):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for row in rows:
            example = tf.train.Example()
            for name, values in row.items():
                kind = {int: "int64_list", float: "float_list", bytes: "bytes_list"}[
                    type(values[0])
                ]
                getattr(example.features.feature[name], kind).value.extend(values)
            writer.write(example.SerializeToString())
    return path


def rows_of(labels):
    return [
        {"label": [y], "ids": [n + 1] * (1 + n % 5), **({"weight": [n / 2]} if n % 3 else {})}
        for n, y in enumerate(labels)
    ]


MIXED = (np.random.default_rng(0).random(300) < 0.2).astype(int).tolist()


@pytest.mark.parametrize(
    ("labels", "compression", "stays"),
    [(MIXED, "", True), (MIXED, "GZIP", False), (sorted(MIXED), "", False)],
)
def test_only_plain_mixed_files_stay_in_place(tmp_path, labels, compression, stays):
    rows = rows_of(labels)
    files = [write(tmp_path / f"part-{n}", rows[n * 150 :][:150], compression) for n in range(2)]
    before = [path.read_bytes() for path in files]
    manifest = tfpipe.adopt(tmp_path / "part-*", tmp_path / "shards")
    assert (
        [file.path for file in manifest.splits["train"].shards] == list(map(str, files))
    ) == stays
    assert [path.read_bytes() for path in files] == before
    assert tfpipe.verify(tmp_path / "shards") == []
    for found, given in zip(support.loaded_rows(tmp_path / "shards"), rows, strict=True):
        assert (found["label"], found["ids"]["input_ids"].tolist()) == (
            *given["label"],
            given["ids"],
        )
        assert found["weight/present"] == ("weight" in given)
        np.testing.assert_equal(found["weight"], given.get("weight", [np.nan])[0])


def test_a_second_split_joins_the_first(tmp_path):
    tfpipe.adopt(write(tmp_path / "a", rows_of(MIXED)), tmp_path / "shards")
    unlabelled = write(tmp_path / "b", [{"ids": [1, 2], "weight": [0.5]}])
    manifest = tfpipe.adopt(unlabelled, tmp_path / "shards", split="test")
    assert {name: split.features for name, split in manifest.splits.items()} == {
        "train": ["ids", "label", "weight"],
        "test": ["ids", "weight"],
    }


def test_a_spec_gives_pictures_and_named_classes(tmp_path):
    rows = []
    for number in range(6):
        support.photo(number).save(content := io.BytesIO(), "PNG")
        rows.append({"image": [content.getvalue()], "class": [[b"rose", b"iris"][number % 2]]})
    features = {"image": {"kind": "image", "size": [40, 56]}, "class": "label"}
    path = write(tmp_path / "flowers.tfrec", rows)
    manifest = tfpipe.adopt(path, tmp_path / "shards", spec={"features": features})
    assert manifest.splits["train"].shards[0].path == str(path)
    for number, row in enumerate(support.loaded_rows(tmp_path / "shards")):
        assert row["class"] == 1 - number % 2
        np.testing.assert_array_equal(row["image"], support.photo(number))
    assert tfpipe.adopt(path, tmp_path / "inferred").spec.features["image"].kind == "image"


def test_a_damaged_file_is_named(tmp_path):
    path = write(tmp_path / "a", rows_of(MIXED))
    path.write_bytes(path.read_bytes()[:-3])
    with pytest.raises(UserError, match=f"{path}.*cut short in record 300"):
        tfpipe.adopt(path, tmp_path / "shards")


@pytest.mark.parametrize(
    "pattern", ["mnist.tfrecord", "penguin/data/*/*.gz", "csv_example_gen/*/*.gz"]
)
def test_tfx_records_load_with_tensorflows_values(data, tmp_path, pattern):
    files = sorted(map(str, (data / "tfrecord_tfx").glob(pattern)))
    features = tfpipe.adopt(files, tmp_path).spec.features
    records = list(
        tf.data.TFRecordDataset(files, "GZIP" * pattern.endswith("gz")).as_numpy_iterator()
    )
    assert set(features) == set(tf.train.Example.FromString(records[0]).features.feature)
    keys = [key for feature in features.values() for key in feature.outputs()]
    batch = next(tfpipe.load(tmp_path, batch_size=len(records), features=keys).as_numpy_iterator())
    order = np.argsort(batch["row_id"])
    for name in features:
        found = batch[name][order].reshape(len(records), -1)
        dtype = {"i": tf.int64, "f": tf.float32, "O": tf.string}[found.dtype.kind]
        expected = tf.io.parse_example(records, {name: tf.io.RaggedFeature(dtype)})[name]
        present = expected.row_lengths().numpy() > 0
        np.testing.assert_array_equal(found[present].ravel(), expected.values)
        if f"{name}/present" in batch:
            np.testing.assert_array_equal(batch[f"{name}/present"][order], present)
