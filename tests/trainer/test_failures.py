"""A failure costs no work that was done, leaves nothing behind, and is called what it is."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
from tfpipe import UserError
from tfpipe.exports import transformers_format
from tfpipe.plumbing import folders, storage
from tfpipe.runs import checkpoints

OPTIONS = {"model": "own_models:two_layers", "target": "y", "precision": "float32"}
FORMAT_1 = OPTIONS | {"learning_rate": 0.05, "batch_size": 8, "epochs": 3, "eval_split": "none"}


def interrupt(monkeypatch, shards, run, **options):
    """Trains until the first checkpoint."""
    save = checkpoints.save

    def save_and_die(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", save_and_die)
        with pytest.raises(KeyboardInterrupt):
            tfpipe.train(shards, run, checkpoint_steps=7, **options)


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(support.FIXTURES / "format-1-own-model", tmp_path / "old [v2] *?")


@pytest.mark.parametrize("name", ["unfinished", "new"])
def test_runs_of_both_formats_resume_whatever_their_path(old, monkeypatch, capsys, name):
    if name == "new":
        interrupt(monkeypatch, old / "shards", old / name, **FORMAT_1)
    tfpipe.train(old / "shards", old / name, **FORMAT_1)
    assert "Resuming from update 7" in capsys.readouterr().err
    found = tfpipe.predict(old / name, old / "source.csv", precision="float32")
    np.testing.assert_allclose(found.y, np.loadtxt(old / "unbroken.txt"), atol=1e-4)
    tfpipe.export(old / name, old / "served", format="saved-model")


def test_only_damage_is_called_damage(old, monkeypatch):
    interrupt(monkeypatch, old / "shards", old / "run", **FORMAT_1)
    for code in (errno.EACCES, errno.EIO):

        def refuse(path, code=code, **_):
            raise OSError(code, os.strerror(code), path)

        with monkeypatch.context() as patch:
            patch.setattr(np, "load", refuse)
            with pytest.raises(OSError, match=f"{os.strerror(code)}.*update-7"):
                tfpipe.train(old / "shards", old / "run", **FORMAT_1)
    path = old / "run" / "checkpoints" / "update-7.npz"
    content = bytearray(path.read_bytes())
    content[200] ^= 1
    path.write_bytes(content)
    with pytest.raises(UserError, match="is damaged"):
        tfpipe.train(old / "shards", old / "run", **FORMAT_1)


def test_a_checkpoint_is_synced_before_the_earlier_one_goes(tmp_path, monkeypatch):
    checkpoints.save(str(tmp_path), SimpleNamespace(shapes=dict), "update-1", {})
    synced = []

    def note(path):
        assert (tmp_path / "update-1.npz").exists()
        synced.append(os.path.basename(path).lstrip(".")[:11])

    monkeypatch.setattr(storage, "sync", note)
    monkeypatch.setattr(storage.files, "sync", note)
    checkpoints.save(str(tmp_path), SimpleNamespace(shapes=dict), "update-2", {})
    assert synced == ["update-2.np", tmp_path.name[:11], "latest.json", tmp_path.name[:11]]
    assert sorted(os.listdir(tmp_path)) == ["latest.json", "update-2.npz"]


def test_a_token_budget_resumes_with_its_own_plan_or_not_at_all(
    reviews, tiny_bert, tmp_path, monkeypatch
):
    shards = reviews / "shards"
    options = {"model": tiny_bert, "target": "toxic", "precision": "float32", "dropout": 0}
    options |= {"batch_tokens": 150, "epochs": 1, "eval_split": "none", "learning_rate": 1e-3}
    interrupt(monkeypatch, shards, tmp_path / "one", **options)
    with pytest.raises(UserError, match="fitted to 1 replica"):
        tfpipe.train(shards, tmp_path / "one", strategy="mirrored", **options)
    interrupt(monkeypatch, shards, tmp_path / "two", strategy="mirrored", **options)
    assert tfpipe.train(shards, tmp_path / "two", **options)["train"]["examples"] == 203
    tfpipe.train(shards, tmp_path / "whole", strategy="mirrored", **options)
    np.testing.assert_allclose(
        *(support.weights_of(tmp_path / name) for name in ("two", "whole")), atol=2e-5
    )


def test_an_interrupted_export_leaves_nothing_and_can_be_repeated(trained, tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    def move_or_die(source, target, replace=os.replace):
        return die() if target == str(tmp_path / "out" / "config.json") else replace(source, target)

    cases = ((transformers_format, "read_bundle", die, []), (os, "replace", move_or_die, ["out"]))
    for owner, name, action, left in cases:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, action)
            with pytest.raises(KeyboardInterrupt):
                tfpipe.export(trained, tmp_path / "out", format="transformers")
        assert os.listdir(tmp_path) == left
    (tmp_path / "out" / "config.json").write_text("half")
    tfpipe.export(trained, tmp_path / "out", format="transformers")
    assert not [name for name in os.listdir(tmp_path / "out") if name.startswith(".")]
    with pytest.raises(UserError, match="holds other files"):
        folders.check_is_empty(str(tmp_path / "out"), "it")


def test_a_stopped_prediction_clears_up_and_a_killed_one_is_cleared_up_after(old, tmp_path):
    pd.DataFrame({"a": np.zeros(300_000), "b": 0}).to_csv(old / "large.csv", index=False)
    (out := tmp_path / "out").mkdir()
    command = [*support.COMMAND, "predict", old / "first", old / "large.csv", "-o", out / "p.csv"]
    # A killed one leaves its folder and that folder's lock.
    for number, status, left in ((signal.SIGTERM, 143, 0), (signal.SIGKILL, -9, 2)):
        with subprocess.Popen(command) as process:
            support.wait_until(lambda: any(out.glob(".*/scores")), process)
            process.send_signal(number)
        assert (process.returncode, len(os.listdir(out))) == (status, left)
    tfpipe.predict(old / "first", old / "source.csv", out / "p.csv")
    assert os.listdir(out) == ["p.csv"]


def test_a_full_or_read_only_disk_is_one_line(old, tmp_path):
    isolate = ["unshare", "--map-root-user", "--mount"]
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "tmpfs", disk]
    if not shutil.which("unshare") or subprocess.run([*isolate, *mount]).returncode:
        pytest.skip("A small disk is mounted in a namespace, which this machine does not allow")
    pd.DataFrame({"a": np.zeros(9000), "b": 0}).to_csv(old / "large.csv", index=False)
    script = Path(__file__).with_name("small_disk.py")
    done = subprocess.run(
        [*isolate, sys.executable, script, old, disk], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
