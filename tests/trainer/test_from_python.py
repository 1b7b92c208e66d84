"""Functions as options, callbacks, safe defaults, and many jobs in one process."""

import dataclasses
import gc

import keras
import numpy as np
import own_models
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError
from tfpipe.loader.opening import Shards
from tfpipe.models.text.encoder import TextClassifier
from tfpipe.plumbing.importing import Functions
from tfpipe.recipe import Recipe
from tfpipe.runs import checkpoints
from tfpipe.training import session, starting

EXACT = {"precision": "float32"}


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("numbers"), np.random.default_rng(0)
    x = rng.normal(size=(4000, 2))
    table = pd.DataFrame(
        {"x": list(x), "y": x[:, 0] > 1.5, "n": 100 + 10 * rng.exponential(size=4000)}
    )
    features = {"x": {"kind": "array", "shape": [2]}, "y": "label", "n": "number"}
    support.convert(folder, table, features, spec={"holdout": {"validation": 0.1}})
    return folder / "shards"


@pytest.fixture(scope="module")
def skewed(tmp_path_factory, tiny_bert):
    """540 rows to train on."""
    folder, n = tmp_path_factory.mktemp("skewed"), np.arange(600)
    table = pd.DataFrame({"text": n, "x": [[each, 0] for each in n], "rare": n % 20 == 0})
    text = {"kind": "text", "tokenizer": tiny_bert, "max_length": 8}
    features = {
        "text": text,
        "x": {"kind": "array", "shape": [2]},
        "rare": "label",
        "kind": "label",
    }
    table["kind"] = np.minimum(n % 31, 2)
    support.convert(folder, table, features, spec={"holdout": {"validation": 0.1}})
    return folder / "shards", tiny_bert


def test_a_function_is_the_model_and_another_the_loss(numbers, tmp_path):
    def pinball(truth, outputs):
        return keras.ops.maximum(0.9 * (truth - outputs), 0.1 * (outputs - truth))

    options = {"target": "n,y", "inputs": "x", "learning_rate": 0.03, "eval_split": "none", **EXACT}
    build = lambda inputs, outputs: own_models.dense(inputs, outputs)  # noqa: E731
    tfpipe.train(numbers, tmp_path / "run", model=build, loss={"n": pinball}, **options)
    found = tfpipe.predict(tmp_path / "run", numbers, columns=["n", "n/true"], **EXACT)
    assert (found.n > found["n/true"]).mean() == pytest.approx(0.9, abs=0.04)
    with pytest.raises(UserError, match="one value for each row"):
        tfpipe.train(
            numbers, tmp_path / "b", model=build, loss=lambda a, b: keras.ops.mean(a - b), **options
        )


def test_a_keras_loss_equals_the_built_in_one(numbers, tmp_path):
    options = {"model": own_models.dense, "target": "y", "inputs": "x", "steps": 3, **EXACT}
    losses = [
        tfpipe.train(numbers, tmp_path / str(n), loss=loss, **options)["validation"]["loss"]
        for n, loss in enumerate(
            ["default", keras.losses.CategoricalCrossentropy(from_logits=True)]
        )
    ]
    assert losses[0] == pytest.approx(losses[1], abs=1e-6)


def test_a_function_augments(tmp_path):
    pictures = [tf.io.encode_png(support.photo(n, 8, 8)).numpy() for n in range(4)]
    table = pd.DataFrame({"image": pictures, "y": [0, 1] * 2})
    support.convert(tmp_path, table, {"image": {"kind": "image", "size": 8}, "y": "label"})
    options = {"model": own_models.mean_colour, "weight_decay": 0, "learning_rate": 0.1, **EXACT}
    kernels = []
    for steps in (1, 3):  # Black pictures leave the kernel as it began.
        blacken = lambda image, seed: tf.zeros_like(image)  # noqa: E731
        tfpipe.train(
            tmp_path / "shards",
            tmp_path / str(steps),
            augment=["flip", blacken],
            steps=steps,
            **options,
        )
        kernels.append(tfpipe.load_model(tmp_path / str(steps)).get_weights()[0])
    np.testing.assert_array_equal(*kernels)


@pytest.mark.parametrize(("stage", "last"), [("train", 1), ("validation", 29)])
def test_callbacks_see_every_update_and_may_end_the_run(numbers, tmp_path, stage, last):
    seen = []
    callbacks = [seen.append, lambda figures: figures["stage"] == stage]
    options = {
        "model": own_models.dense,
        "target": "y",
        "inputs": "x",
        "checkpoint_steps": 5,
        **EXACT,
    }
    metrics = tfpipe.train(numbers, tmp_path, callbacks=callbacks, **options)
    # Being balanced, it validates four times in an epoch of 113 updates.
    expected = [*(("train", n + 1) for n in range(last)), ("validation", last)]
    assert [(each["stage"], each["update"]) for each in seen] == expected
    assert seen[-1]["auc"] == tfpipe.evaluate(tmp_path, numbers, **EXACT)["auc"]
    assert metrics["train"]["updates"] == last
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize(
    ("options", "epochs"),
    [
        ({}, 1),
        ({"balance": "rare,kind"}, 1),
        ({"batch_size": 2}, 2),
        ({"batch_size": 4}, 3),
        ({"batch_size": 4, "eval_split": "none"}, 1),
        ({"balance": "none"}, 3),
        ({"balance": "kind"}, 3),
        ({"fade_epochs": 1}, 3),
        ({"target": "kind", "eval_split": "none"}, 3),
        ({"model": own_models.dense, "inputs": "x"}, 3),
        ({"model": own_models.dense, "inputs": "x", "eval_split": "none"}, 1),
    ],
)
def test_a_run_that_repeats_the_rarer_of_two_classes_is_short(skewed, tmp_path, options, epochs):
    shards, model = skewed
    functions, given = Functions(), {"model": model, "target": "rare", "batch_size": 1} | options
    _, run, recipe = starting.settle(shards, tmp_path, None, given, functions)
    loop = session.prepare(Shards.open(shards), run, recipe, support.hardware("CPU"), functions)
    assert loop.run.recipe.epochs == epochs


def test_the_step_is_pure_and_the_same_with_either_kernels(rich, tiny_bert, tmp_path):
    recipe = Recipe(
        model=tiny_bert, target=("rich", "price"), dropout=0, warmup=0, eval_split="none"
    )
    recipe, shards = dataclasses.replace(recipe, batch_size=32), Shards.open(rich / "shards")
    loops = [
        session.prepare(shards, str(tmp_path), recipe, support.hardware(device), Functions())
        for device in ("TPU", "CPU")
    ]
    portable, stepper = loops[0], loops[1].stepper
    step = portable.stepper._step
    state = {name: stepper.read(name).copy() for name in stepper.shapes()}
    state = keras.tree.map_structure(tf.constant, state)
    facts = portable.schedule | portable.objective.facts(0)
    batch = next(iter(portable.feed.dataset(tfpipe.loader.windows.Host(), 0)))
    before = portable.network.model.get_weights()
    first, second = (step.learn(state, facts, batch)[0] for _ in range(2))
    keras.tree.map_structure(np.testing.assert_array_equal, first, second)
    keras.tree.map_structure(
        np.testing.assert_array_equal, before, portable.network.model.get_weights()
    )
    stepper.start(0)
    stepper.learn()
    assert first["batches"] == stepper.read("batches") == 1
    for name in (name for name in state if name.startswith("first/")):
        assert "type_emb" in name or np.abs(first[name]).max() > 0
        np.testing.assert_allclose(first[name], stepper.read(name), atol=1e-6)


def test_replicas_and_resuming_stay_exact_with_all_kinds_of_target(
    rich, tiny_bert, tmp_path, monkeypatch
):
    options = {"target": "rich,tone,price,marks", "weight": "w", "inputs": "text,amount,lang"}
    options |= {"model": tiny_bert, "soft_labels": True, "dropout": 0, "accumulate": 2, **EXACT}
    options |= {"learning_rate": 1e-3, "epochs": 2, "ramp_epochs": 1, "eval_split": "none"}
    tfpipe.train(rich / "shards", tmp_path / "whole", **options)

    def die(*arguments, save=checkpoints.save):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "save", die)
        with pytest.raises(KeyboardInterrupt):
            tfpipe.train(rich / "shards", tmp_path / "run", checkpoint_steps=5, **options)
    assert "weights/classifier/dense_kernel:0" in np.load(tmp_path / "run/checkpoints/update-5.npz")
    tfpipe.train(rich / "shards", tmp_path / "run", strategy="mirrored", **options)
    whole, found = (
        tfpipe.predict(tmp_path / name, rich / "shards", split="validation", **EXACT).drop(
            columns="id"
        )
        for name in ("whole", "run")
    )
    np.testing.assert_allclose(found, whole, rtol=1e-6, atol=1e-5)


@pytest.mark.usefixtures("own_objects")
def test_a_finished_job_leaves_no_model_or_graph_behind(reviews, tiny_bert, tmp_path):
    def alive():
        gc.collect()
        return sum(
            type(each).__name__ == "FuncGraph" or type(each) is TextClassifier
            for each in gc.get_objects()
        )

    counts = []
    for number in range(2):
        tfpipe.train(
            reviews / "shards", tmp_path / str(number), model=tiny_bert, target="toxic", steps=1
        )
        tfpipe.predict(tmp_path / str(number), reviews / "test.csv")
        counts.append(alive())
    assert counts[1] <= counts[0]
