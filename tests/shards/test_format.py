import json
import shutil

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from google.protobuf.message import DecodeError

import tfpipe
from tfpipe import UserError, cli
from tfpipe.shards import example, records
from tfpipe.shards.parsing import Examples


def test_records_are_what_tensorflow_writes_and_parses(tmp_path):
    rng = np.random.default_rng(0)
    edges = [0, 127, 128, 16383, 16384, -1, 2**63 - 1, -(2**63)]
    integers = [edges, *(rng.integers(0, 2 ** rng.integers(1, 60), n).tolist() for n in range(199))]
    floats = [rng.normal(size=n % 40).astype("float32").tolist() for n in range(200)]
    blobs = [[rng.bytes(n * n)] for n in range(200)]
    columns = {
        "i" * 200: (integers, pa.int64()),
        "é": (floats, pa.float32()),
        "b": (blobs, pa.binary()),
    }
    entries = [example.entry(k, pa.array(v, pa.large_list(t))) for k, (v, t) in columns.items()]
    serialized = example.examples(*entries)

    with tf.io.TFRecordWriter(str(tmp_path / "theirs")) as writer:
        for record in serialized.to_pylist():
            writer.write(record)
    assert records.frame(serialized).tobytes() == (tmp_path / "theirs").read_bytes()
    kinds = zip(columns, [tf.int64, tf.float32, tf.string], strict=True)
    parsed = tf.io.parse_example(
        serialized.to_pylist(), {k: tf.io.RaggedFeature(t) for k, t in kinds}
    )
    for name, (values, _) in columns.items():
        assert parsed[name].to_list() == values
        assert Examples(serialized.to_pylist()).columns()[1][name].to_pylist() == values


def values_by_protobuf(record):
    try:
        entries = tf.train.Example.FromString(record).features.feature
    except DecodeError:
        return None
    kinds = {name: feature.WhichOneof("kind") for name, feature in entries.items()}
    found = {name: list(getattr(entries[name], kind).value) for name, kind in kinds.items() if kind}
    return {name: values for name, values in found.items() if values}


def test_other_writers_records_parse_as_protobuf_parses_them():
    def field(number, content):
        return bytes([number << 3 | 2, len(content)]) + content

    def entry(key, kind, content):
        return field(1, field(2, field(kind, content)) + field(1, key))  # The key comes last.

    rng = np.random.default_rng(0)
    entries = [
        entry(b"i", 3, b"\x08\x05\x08\xac\x02"),  # Not packed.
        entry(b"i", 3, field(1, b"\x01") + field(1, b"") + field(1, b"\xff" * 9 + b"\x01")),
        entry(b"f", 2, b"\x0d" + np.float32(1.5).tobytes()),
        entry(b"f", 2, field(1, b"abc")),
        entry(b"b", 1, field(1, b"") + field(1, b"two")),
        entry(b"b", 1, b""),
        b"\x19" + bytes(8),  # A field that Example does not have.
    ]
    serialized = [b""]
    for _ in range(500):
        parts = (field(1, entries[n]) for n in rng.integers(0, len(entries), rng.integers(1, 5)))
        serialized.append(b"".join(parts)[: None if rng.random() < 0.8 else rng.integers(1, 30)])
    expected = list(map(values_by_protobuf, serialized))
    examples = Examples(serialized)
    assert examples.is_bad.tolist() == [each is None for each in expected]
    rows = pa.table(examples.columns()[1]).to_pylist()
    found = [{name: values for name, values in row.items() if values} for row in rows]
    assert found == [each for each in expected if each is not None]
    assert Examples([b"\x0a" + b"\xff" * n for n in range(14)]).is_bad.all()


def test_records_may_straddle_and_exceed_a_read(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "_GROUP_BYTES", 50)
    written = [bytes([n]) * (n * n % 301) for n in range(60)]
    with tf.io.TFRecordWriter(path := str(tmp_path / "file")) as writer:
        for record in written:
            writer.write(record)
    assert [record for group in records.read_groups(path) for record in group] == written


def test_a_bare_reader_parses_shards(reviews):
    fields = {
        "text": tf.io.VarLenFeature(tf.int64),
        "toxic": tf.io.FixedLenFeature([], tf.int64),
        "id": tf.io.FixedLenFeature([], tf.string),
        "row_id": tf.io.FixedLenFeature([], tf.int64),
    }
    path = reviews / "shards" / "train-00000-of-00001.tfrecord"
    parsed = tf.io.parse_example(next(iter(tf.data.TFRecordDataset(str(path)).batch(999))), fields)
    assert list(map(int, parsed["id"].numpy())) == parsed["row_id"].numpy().tolist()
    assert sorted(parsed["row_id"].numpy()) == list(range(203))


def test_verify_names_each_bad_file(reviews, tmp_path, capsys):
    shards = shutil.copytree(reviews / "shards", tmp_path / "shards")
    assert cli.main(["verify", str(shards)]) == 0
    flipped, cut, missing = sorted(shards.glob("*.tfrecord"))
    for path in (flipped, shards / "train.index"):
        content = bytearray(path.read_bytes())
        content[100] ^= 1
        path.write_bytes(content)
    cut.write_bytes(cut.read_bytes()[:-5])
    missing.unlink()
    capsys.readouterr()
    assert cli.main(["verify", str(shards)]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith(f"{flipped} is damaged") and "record" in line for line in lines)
    named = {line.split()[0] for line in lines}
    assert named == set(map(str, (flipped, cut, missing, shards / "train.index")))


def test_unfinished_and_newer_shards_do_not_load(reviews, tmp_path):
    shards = shutil.copytree(reviews / "shards", tmp_path / "shards")
    manifest = shards / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UserError, match="format version 99"):
        tfpipe.load(shards)
    manifest.unlink()
    with pytest.raises(UserError, match="did not finish"):
        tfpipe.load(shards)
