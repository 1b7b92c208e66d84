"""What a bucket costs, and what its refusals are called."""

import threading
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError, cli
from tfpipe.converter import conversion
from tfpipe.loader import plan, records
from tfpipe.loader.opening import Shards
from tfpipe.plumbing import locking, runtime, storage
from tfpipe.plumbing.storage import clients
from tfpipe.shards import index

LABELS = {"splits": {"train": pd.DataFrame({"y": [0, 1]})}, "features": {"y": "label"}}


def visible(folder):
    names = [name for name in storage.files_below(folder) if not name.startswith(".")]
    return {name: storage.read(f"{folder}/{name}") for name in names}


def test_two_small_tables_take_few_requests(service, far, reviews, tmp_path):
    spec = tfpipe.shard(reviews / "spec.yaml", reviews / "shards").spec.to_dict()
    del spec["splits"]["test"]
    for name in ("train.csv", "validation.csv"):
        storage.copy(str(reviews / name), f"{far}/{name}")
    service("stats")
    tfpipe.shard(spec, f"{far}/shards", data_dir=far)
    assert service("stats")["requests"] <= 100
    tfpipe.shard(spec, tmp_path, data_dir=reviews)
    assert visible(f"{far}/shards") == support.contents(tmp_path)


def test_pictures_take_one_request_each_whatever_their_names(service, far, tmp_path, monkeypatch):
    monkeypatch.setattr(conversion, "WORKS_LOCALLY_BYTES", 0)
    names = [f"train/{'ab'[n % 2]}/{n} %20#?.png" for n in range(600)]
    for number, name in enumerate(names):
        (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        support.photo(number, 4, 4).save(path, "PNG")
        storage.copy(str(path), f"{far}/in/{name}")
    spec = tfpipe.init(f"{far}/./in/")
    service("stats")
    tfpipe.shard(spec, f"{far}/shards")
    assert service("stats")["requests"] < 1.5 * len(names)
    tfpipe.shard(tfpipe.init(tmp_path / "in"), tmp_path / "shards")
    assert visible(f"{far}/shards") == support.contents(tmp_path / "shards")

    table = pd.DataFrame({"path": [*names, "train/a/lost.png"]})
    with pytest.raises(UserError, match="row 601.*names no file"):
        support.convert(
            tmp_path / "b", table.assign(path=f"{far}/in/" + table.path), {"path": "image"}
        )


def test_a_swap_that_is_cut_short_anywhere_is_mended(far, tmp_path, monkeypatch):
    other = LABELS | {"splits": {"test": pd.DataFrame({"y": [1, 2]})}}
    tfpipe.shard(other, tmp_path)
    budget = [0]

    def failing(action):
        def act(*arguments):
            action(*arguments)
            budget[0] -= 1
            if budget[0] == -1:
                raise ConnectionError

        return act

    monkeypatch.setattr(storage, "move", failing(storage.move))
    # A move is a copy and a removal, and may end between them.
    monkeypatch.setattr(storage.files, "remove_files", failing(lambda _: None))
    for has_dataset in (False, True):
        for allowed in range(100):
            folder, budget[0] = f"{far}/{has_dataset}-{allowed}", -1
            if has_dataset:
                tfpipe.shard(LABELS, folder)
            budget[0] = allowed
            try:
                tfpipe.shard(other if has_dataset else LABELS, folder)
                break
            except ConnectionError:
                tfpipe.shard(other, folder)
            assert visible(folder) == support.contents(tmp_path)
        assert allowed > 4


def test_the_stream_is_the_disks_and_fetches_little_more_than_it_uses(
    service, far, tmp_path, monkeypatch
):
    """All sizes are a sixteenth of the real ones."""
    monkeypatch.setattr(index, "WINDOW_BYTES", index.WINDOW_BYTES // 16)
    monkeypatch.setattr(plan, "BLOCK_BYTES", plan.BLOCK_BYTES // 16)
    monkeypatch.setattr(records, "BUCKET", replace(records.BUCKET, gap_bytes=1 << 16))
    rng, rows, size = np.random.default_rng(0), 12_000, 5000
    table = pd.DataFrame({"x": [rng.bytes(size) for _ in range(rows)], "y": rng.random(rows) < 0.1})
    features = {"x": {"kind": "string", "dtype": "bytes"}, "y": "label"}
    spec = {"splits": {"train": table}, "features": features}
    spec |= {"folds": {"count": 5, "stratify": "y"}}
    for folder in (far, tmp_path):
        tfpipe.shard(spec, folder, shard_size="8MB")
    one_of_8 = {"host_index": 5, "host_count": 8}
    for options, most in [
        ({}, 1.3),
        ({"balance": "y", "fold": 1}, 1.5),
        (one_of_8, 1.5),
        (one_of_8 | {"balance": "y"}, 1.5),
    ]:
        options |= {"batch_size": 64, "features": ["x", "y"]}
        service("stats")
        found = list(tfpipe.load(far, **options).as_numpy_iterator())
        counts, used = service("stats"), sum(batch["sample_weight"].sum() for batch in found)
        # The index weighs sixteen times as much here as beside real pictures.
        index_bytes = 8 * rows * 36
        assert counts["bytes_out"] - index_bytes < most * used * size
        assert counts["requests"] < 0.2 * used
        expected = list(tfpipe.load(tmp_path, **options).as_numpy_iterator())
        tf.nest.map_structure(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize("name", ["format-1", "gzip"])
def test_other_shards_load_too(far, name, tmp_path):
    near = support.FIXTURES / "format-1" / "shards"
    if name == "gzip":
        features = {"text": support.CHARACTERS, "toxic": "label"}
        support.convert(tmp_path, support.review_table(90, 0), features, compression="gzip")
        near = tmp_path / "shards"
    for file in storage.files_below(str(near)):
        storage.copy(str(near / file), f"{far}/{name}/{file}")
    streams = (tfpipe.load(each, batch_size=8, balance="toxic") for each in (f"{far}/{name}", near))
    tf.nest.map_structure(np.testing.assert_array_equal, *(list(each) for each in streams))


def test_importing_tensorflow_first_is_noticed(far, monkeypatch):
    tfpipe.shard(LABELS, far)
    for name in runtime.GCS_VARIABLES:
        monkeypatch.delenv(name)
    runtime.bound_gcs_reads()
    with pytest.warns(UserWarning, match="Import tfpipe first"):
        tfpipe.load(far)


def test_each_refusal_is_named(service, far, tmp_path, monkeypatch, capsys):
    (tmp_path / "a.csv").write_text("y\n0\n1\n")
    (spec := tmp_path / "spec.yaml").write_text("{splits: {train: a.csv}, features: {y: label}}")
    assert cli.main(["shard", str(spec), "-o", far]) == 0
    monkeypatch.setattr(clients, "RETRY_SECONDS", 0.01)
    monkeypatch.setattr(clients, "_client", clients._client.__wrapped__)
    for folder, status, message in [
        ("gs://buckte/shards", None, "There is no bucket gs://buckte"),
        (far, 403, "is denied (403)"),
        (far, 401, "no valid credentials"),
        (far, 503, "were exhausted"),
    ]:
        service(f"fail?status={status}&share={int(bool(status))}")
        for command in (["shard", spec, "-o", folder], ["train", folder, "-o", tmp_path / "run"]):
            capsys.readouterr()
            assert cli.main(list(map(str, command))) == 2
            assert message in (error := capsys.readouterr().err)
            assert error.count("\n") == 1
    service("fail?share=0")
    assert cli.main(["shard", str(spec), "-o", "s3://bucket/shards"]) == 2
    assert "TensorFlow reads only disks and gs://" in capsys.readouterr().err
    assert "create_bucket" not in service("stats")


def test_a_shard_that_is_denied_during_training_is_not_called_damaged(service, far, tmp_path):
    table = pd.DataFrame({"x": np.arange(40.0), "y": [0, 1] * 20})
    tfpipe.shard({"splits": {"train": table}, "features": {"x": "number", "y": "label"}}, far)
    stream = tfpipe.load(far, batch_size=8)
    shards = Shards.open(far)
    service("fail?status=403&share=1&match=tfrecord")
    with pytest.raises(PermissionError, match="tfrecord is denied"), shards.explaining_failures():
        list(stream)


def test_a_folder_has_one_writer(far, monkeypatch):
    monkeypatch.setattr(locking, "LEASE_SECONDS", 3)
    with locking.exclusive(far, "training") as check:
        with pytest.raises(UserError, match="Another conversion is writing"):
            tfpipe.shard(LABELS, far)
        check()
        storage.remove(far)
        with pytest.raises(UserError, match="took over"):
            check()

    # A writer on another machine shows only by its lease.
    lease, has_died = f"{far}/.tfpipe-lock-elsewhere", threading.Event()

    def renew():
        while not has_died.wait(0.3):
            storage.write(lease, b"")

    storage.write(lease, b"")
    (other := threading.Thread(target=renew)).start()
    with pytest.raises(UserError, match="Another conversion is writing"):
        tfpipe.shard(LABELS, far)
    has_died.set()
    other.join()
    tfpipe.shard(LABELS, far)
    assert not [name for name in storage.files_below(far) if "lock" in name]
