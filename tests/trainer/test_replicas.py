"""Replicas, worker processes, and runs that are killed."""

import json
import os
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import support
from support import saved_update

import tfpipe
from tfpipe.plumbing import folders
from tfpipe.runs import checkpoints

# 203 rows leave filler in each epoch's last batch, and 13 batches an epoch do not divide by 2.
RECIPE = {
    "target": "toxic",
    "batch_size": 16,
    "accumulate": 2,
    "clip_norm": 0.05,
    "learning_rate": 1e-3,
    "precision": "float32",
}


def command(reviews, model, run, **options):
    flags = (f"--{key.replace('_', '-')}={value}" for key, value in (RECIPE | options).items())
    return [
        *support.COMMAND,
        "train",
        str(reviews / "shards"),
        "--model",
        model,
        "-o",
        str(run),
        *flags,
    ]


def test_replicas_and_workers_reach_the_weights_of_one(reviews, tiny_bert, tmp_path):
    options = {"dropout": 0, "epochs": 2}
    results = [
        tfpipe.train(
            reviews / "shards", tmp_path / name, model=tiny_bert, strategy=name, **RECIPE, **options
        )
        for name in ("single", "mirrored")
    ]
    subprocess.run(
        command(reviews, tiny_bert, tmp_path / "workers", local_workers=2, **options),
        check=True,
        timeout=300,
    )
    results.append(json.loads((tmp_path / "workers" / "metrics.json").read_text()))
    for name, metrics in zip(("mirrored", "workers"), results[1:], strict=True):
        assert "2 CPU replicas" in metrics["train"]["hardware"]
        assert (metrics["train"]["examples"], metrics["validation"]["rows"]) == (406, 77)
        assert metrics["validation"]["loss"] == pytest.approx(
            results[0]["validation"]["loss"], abs=1e-5
        )
        np.testing.assert_allclose(
            support.weights_of(tmp_path / name), support.weights_of(tmp_path / "single"), atol=2e-5
        )


def train_own(folder, name, frame, **options):
    support.convert(
        folder, frame, {"x": {"kind": "array", "shape": [len(frame.x[0])]}, "y": "label"}
    )
    run = folder / options["strategy"]
    tfpipe.train(
        folder / "shards",
        run,
        model=f"own_models:{name}",
        target="y",
        precision="float32",
        **options,
    )
    return tfpipe.load_model(run).get_weights()


def test_batch_norm_is_synchronised(tmp_path):
    frame = pd.DataFrame(
        {"x": list(np.random.default_rng(0).normal(3, 1, (64, 5))), "y": [0, 1] * 32}
    )
    one, two = (
        train_own(tmp_path, "normalized", frame, strategy=name) for name in ("single", "mirrored")
    )
    assert np.abs(one[3]).min() > 0.01  # The moving mean has moved.
    for ours, theirs in zip(one, two, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_replicas_drop_different_values(tmp_path):
    frame = pd.DataFrame({"x": [[1.0] * 2000] * 3, "y": [0, 1, 2]})
    options = {"balance": "none", "batch_size": 2, "steps": 1, "strategy": "mirrored"}
    kernel, _ = train_own(tmp_path, "dropping", frame, **options)
    # Half would stay at zero if both replicas had one mask.
    assert (kernel[:, 0] == 0).mean() == pytest.approx(0.25, abs=0.04)


def test_a_killed_run_ends_as_an_unbroken_one(reviews, tiny_bert, tmp_path, monkeypatch):
    options = {"epochs": 12, "checkpoint_steps": 11, "monitor": "loss"}
    run = tmp_path / "run"

    def train(folder):
        return tfpipe.train(reviews / "shards", folder, model=tiny_bert, **RECIPE, **options)

    expected = train(tmp_path / "whole")
    for number, status in ((signal.SIGKILL, -9), (signal.SIGTERM, 143)):
        target = saved_update(run) + 12
        with subprocess.Popen(command(reviews, tiny_bert, run, **options)) as process:
            support.wait_until(lambda target=target: saved_update(run) > target, process)
            process.send_signal(number)
        assert process.returncode == status

    # In mid-checkpoint: the variables are half written, and latest.json is not yet replaced.
    def die(path, _):
        for data in Path(path).parent.glob(f"update-{(saved_update(run) // 11 + 1) * 11}.npz"):
            data.write_bytes(data.read_bytes()[:99])
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "folders", SimpleNamespace(**vars(folders) | {"write": die}))
        with pytest.raises(KeyboardInterrupt):
            train(run)
    found = train(run)
    assert found["train"]["examples"] == expected["train"]["examples"]
    assert found["train"]["best_epoch"] == expected["train"]["best_epoch"] > 8
    np.testing.assert_allclose(
        support.weights_of(run), support.weights_of(tmp_path / "whole"), atol=1e-6
    )


def test_workers_resume_after_one_is_killed_or_all_are_stopped(reviews, tiny_bert, tmp_path):
    options = {"epochs": 14, "checkpoint_steps": 7, "eval_split": "none", "local_workers": 2}
    subprocess.run(
        command(reviews, tiny_bert, tmp_path / "whole", **options), check=True, timeout=300
    )
    run = tmp_path / "run"
    again = command(reviews, tiny_bert, run, **options)
    with subprocess.Popen(again) as process:
        support.wait_until(lambda: saved_update(run) > 10, process)
        os.kill(support.children(process)[1], signal.SIGKILL)
    assert process.returncode == 137
    target = saved_update(run)
    with subprocess.Popen(again) as process:
        support.wait_until(lambda: saved_update(run) > target, process)
        process.terminate()
    assert process.returncode == 143
    subprocess.run(again, check=True, timeout=300)
    np.testing.assert_allclose(
        support.weights_of(run), support.weights_of(tmp_path / "whole"), atol=1e-6
    )
