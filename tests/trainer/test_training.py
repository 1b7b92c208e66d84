import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError
from tfpipe.plumbing import locking
from tfpipe.plumbing.importing import Functions
from tfpipe.recipe import Recipe, gather_options
from tfpipe.training import optimizer


@pytest.fixture
def train(reviews, tiny_bert, tmp_path):
    def train(name="run", **options):
        defaults = {
            "model": tiny_bert,
            "target": "toxic",
            "learning_rate": 5e-3,
            "precision": "float32",
        }
        return tfpipe.train(reviews / "shards", tmp_path / name, **defaults | options)

    return train


def test_a_run_learns_and_holds_all_its_parts(trained):
    metrics = json.loads((trained / "metrics.json").read_text())
    assert metrics["validation"]["auc"] > 0.99
    assert metrics["train"]["examples"] == 4 * 203
    assert {path.name for path in trained.iterdir()} >= {
        "run.json",
        "model",
        "tokenizers",
        "curves.png",
    }
    events = tf.compat.v1.train.summary_iterator(str(next(trained.glob("logs/events*"))))
    logged = {
        value.tag: tf.make_ndarray(value.tensor)
        for event in events
        for value in event.summary.value
    }
    assert logged["train/rows_per_second"] > 0
    assert 0 < logged["train/padding_share"] < 1
    assert 0 <= logged["train/input_wait_share"] < 1
    assert logged["validation/auc"] == pytest.approx(metrics["history"][-1]["auc"])


@pytest.mark.parametrize(
    "options",
    [
        {"target": "y"},
        {"target": "y", "balance": "y,group", "ramp_epochs": 1},
        {"target": "y", "fade_epochs": 1},
        {"target": "score", "soft_labels": True},
        {"target": "marks", "balance": "marks"},
    ],
)
def test_balancing_leaves_probabilities_at_the_true_rates(tmp_path, options):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 6000)
    frame = pd.DataFrame(
        {"x": list(np.eye(2)[x]), "group": x, "y": rng.random(6000) < 0.05 + 0.15 * x}
    )
    frame = frame.assign(z=rng.random(6000) < 0.3, score=0.6 * frame.y + 0.1)
    features = {
        "x": {"kind": "array", "shape": [2]},
        "group": "label",
        "y": "label",
        "score": {"kind": "label", "threshold": 0.5},
        "marks": {"kind": "multilabel", "columns": ["y", "z"]},
    }
    support.convert(tmp_path, frame, features)
    recipe = {
        "model": "own_models:dense",
        "epochs": 8,
        "batch_size": 128,
        "learning_rate": 0.05,
        "clip_norm": 0,
        "weight_decay": 0,
    }
    tfpipe.train(tmp_path / "shards", tmp_path / "run", precision="float32", **recipe, **options)
    found = keras.ops.convert_to_numpy(tfpipe.load_model(tmp_path / "run")({"x": np.eye(2)}))
    if options["target"] == "marks":
        found, expected = tf.sigmoid(found), frame.groupby("group")[["y", "z"]].mean()
    else:
        found, expected = (
            tf.nn.softmax(found)[:, 1],
            frame.groupby("group")[options["target"]].mean(),
        )
    np.testing.assert_allclose(found, expected, atol=0.02)


class Optimizing:
    """One weight, in variables with the CPU's kernels, or else in plain tensors."""

    def __init__(self, start, is_compiled, precision="float32", **timing):
        backend = support.hardware("TPU" if is_compiled else "CPU", precision=precision)
        self.adam = optimizer.AdamW({"w": keras.Variable(start)}, [], 0.1, 1, backend)
        self.facts, hold = optimizer.schedule(**timing), tf.constant if is_compiled else tf.Variable
        self.state = {k: hold(v) for k, v in (self.adam.first_state() | {"w": start}).items()}

    def apply(self, gradient):
        self.state, is_bad = self.adam.apply(
            self.state, self.facts, [tf.constant(gradient, tf.float32)]
        )
        return is_bad


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_optimizer_equals_keras_adamw_on_one_replica(is_compiled):
    rng = np.random.default_rng(0)
    start = rng.normal(size=(3, 4)).astype("float32")
    ours = Optimizing(start, is_compiled, peak_rate=0.1, warmup=0.4, updates=5)
    theirs = keras.Variable(start)
    reference = keras.optimizers.AdamW(weight_decay=0.1, global_clipnorm=1, epsilon=1e-8)
    for rate, size in zip([0.05, 0.1, 0.075, 0.05, 0.025], [5, 0.1, 1, 0.01, 3], strict=True):
        gradient = tf.constant(size * rng.normal(size=(3, 4)), tf.float32)
        ours.apply(gradient)
        reference.learning_rate = rate
        reference.apply([gradient], [theirs])
    np.testing.assert_allclose(ours.state["w"].numpy(), theirs.numpy(), atol=1e-5)


@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_overflow_skips_the_update_and_halves_the_loss_scale(is_compiled):
    ours = Optimizing(
        np.ones((1, 1), "f4"), is_compiled, "float16", peak_rate=1, warmup=0, updates=9
    )
    assert ours.apply([[np.inf]]) == 0
    assert (ours.state["w"].numpy(), ours.state["loss_scale"].numpy()) == (1, 2**14)
    ours.apply([[2.0**13]])
    assert ours.state["w"].numpy() < 1


@pytest.mark.parametrize(
    "options",
    [
        {"target": "lang", "inputs": "text", "batch_tokens": 256, "epochs": 1},
        {"precision": "bfloat16", "batch_tokens": 256, "epochs": 5},
        {"target": "tags", "pooling": "mean", "label_smoothing": 0.02, "epochs": 6},
        {"precision": "float16", "epochs": 5},
    ],
)
def test_heads_and_precisions_train(train, options):
    metrics = train(**options)
    assert metrics["train"]["examples"] == 203 * options["epochs"]
    if options.get("target") == "lang":  # Nothing in the text tells the language.
        assert metrics["validation"]["mean_probability"]["en"] == pytest.approx(5 / 8, abs=0.1)
    else:
        assert metrics["validation"]["auc"] > 0.8


def test_recomputing_changes_nothing_and_frozen_layers_stay(train, tmp_path, tiny_bert):
    from safetensors.numpy import load_file

    for name, recompute in (("plain", False), ("recomputed", True)):
        train(name, steps=4, freeze_layers=1, gradient_checkpointing=recompute, eval_split="none")
    np.testing.assert_allclose(
        *(support.weights_of(tmp_path / n) for n in ("plain", "recomputed")), atol=1e-5
    )
    before, after = (
        load_file(f"{folder}/model.safetensors") for folder in (tiny_bert, tmp_path / "plain/model")
    )
    for name in before:
        assert (before[name] == after[name]).all() == (
            "embeddings" in name or "layer.0" in name
        ) or "key.bias" in name


def test_the_best_epoch_is_kept_and_patience_ends_the_run(train, reviews, tmp_path):
    metrics = train(target="lang", epochs=60, monitor="loss", patience=2, profile_steps="2,3")
    losses = [epoch["loss"] for epoch in metrics["history"]]
    assert len(losses) == np.argmin(losses) + 3 < 60
    found = tfpipe.evaluate(tmp_path / "run", reviews / "shards", precision="float32")
    assert found["loss"] == pytest.approx(min(losses))
    assert any(tmp_path.glob("run/logs/plugins/profile/*/*"))


def test_a_second_stage_starts_from_the_run_and_flags_override_the_config(
    trained, reviews, tmp_path
):
    config = tmp_path / "config.yaml"
    config.write_text(f"model: {trained}\ntarget: toxic\nepochs: 9\nlearning-rate: 1e-9\n")
    metrics = tfpipe.train(reviews / "shards", tmp_path / "run", config=config, steps=1)
    assert metrics["train"]["updates"] == 1
    np.testing.assert_allclose(
        support.weights_of(tmp_path / "run"), support.weights_of(trained), atol=1e-6
    )
    assert tfpipe.train(reviews / "shards", tmp_path / "run", config=config, steps=1) == metrics


def test_an_option_cancels_its_rival_in_a_config_or_a_stored_run(tmp_path):
    (config := tmp_path / "config.yaml").write_text("ramp_epochs: 2\nseed: 1\n")
    assert gather_options(config, {"fade_epochs": 1}, Functions())[0] == {
        "seed": "1",
        "fade_epochs": 1,
    }
    stored, given = (
        Recipe(model="", target=("y",), **each)
        for each in ({"epochs": 3, "batch_size": 8}, {"steps": 5})
    )
    completed = given.completed(stored, ["epochs", "batch_size"])
    assert (completed.epochs, completed.steps, completed.batch_size) == (None, 5, 8)


def test_a_loss_that_is_not_finite_stops_the_run(tmp_path):
    frame = pd.DataFrame({"x": [[1.0], [np.inf]] * 9, "y": [0, 1] * 9})
    support.convert(tmp_path, frame, {"x": {"kind": "array", "shape": [1]}, "y": "label"})
    with pytest.raises(UserError, match="stopped being finite"):
        tfpipe.train(tmp_path / "shards", tmp_path / "run", model="own_models:dense", target="y")
    assert not (tmp_path / "run" / "metrics.json").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "no/such/model"}, "Unknown model 'no/such/model'"),
        ({"model": "sentence-transformers/all-MiniLM-L6-v2"}, "another vocabulary"),
        ({"target": "toxi"}, "Did you mean 'toxic'"),
        ({"epoch": 1}, "Did you mean 'epochs'"),
        ({"epochs": 1, "steps": 1}, "not both"),
        ({"strategy": "tpu"}, "no TPU chip"),
        ({"train_split": "validation", "fold": 0}, "Leave `fold` out"),
        ({"eval_split": "test"}, "has no label 'toxic'"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(train, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        train(**options)
    assert not (tmp_path / "run").exists()


def test_another_run_or_other_files_are_not_overwritten(train, trained, tmp_path):
    before = support.contents(shutil.copytree(trained, tmp_path / "run"))
    with pytest.raises(UserError, match="holds a run with `epochs` 4, not 5"):
        train(epochs=5)
    assert support.contents(tmp_path / "run") == before
    with pytest.raises(UserError, match="holds other files"):
        train("")


def test_a_second_training_into_one_folder_is_turned_away(train, tmp_path):
    with (
        locking.exclusive(str(tmp_path / "run"), "training"),
        pytest.raises(UserError, match="Another training is writing"),
    ):
        train()
    assert not support.contents(tmp_path / "run")


def test_no_stage_validates_on_rows_that_it_has_learnt(train, tmp_path):
    assert train("second", train_split="validation", steps=1)["validation"] is None
    with pytest.raises(UserError, match="has trained on the split 'validation'"):
        train(model=tmp_path / "second")

    history = train("fold", fold=0, steps=5, eval_steps=3)["history"]
    assert [(each["epoch"], each["update"]) for each in history] == [(1, 3), (1, 4), (2, 5)]
    with pytest.raises(UserError, match="has trained on fold 1"):
        train(model=tmp_path / "fold", fold=1)
    assert train(model=tmp_path / "fold", fold=0, steps=1)["validation"]["rows"] in (101, 102)
