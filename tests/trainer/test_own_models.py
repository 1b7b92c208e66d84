"""A user's model trains, and is stored, as they built it."""

import keras
import numpy as np
import own_models
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError
from tfpipe.backends.kernels import Kernels
from tfpipe.models.keras_file import all_layers
from tfpipe.models.network import Network
from tfpipe.runs.run import Run

X = np.random.default_rng(0).normal(size=(32, 3)).astype("float32")
Y = (X[:, 0] > 0).astype(int)


@pytest.fixture
def train(tmp_path):
    features = {"x": {"kind": "array", "shape": [3]}, "y": "label"}
    support.convert(tmp_path, pd.DataFrame({"x": list(X), "y": Y}), features)

    def train(model, name="run", **options):
        options = {"target": "y", "balance": "none", "precision": "float32"} | options
        tfpipe.train(tmp_path / "shards", tmp_path / name, model=model, **options)
        return tfpipe.load_model(tmp_path / name)

    return train


@pytest.mark.parametrize("strategy", ["single", "mirrored"])
def test_added_losses_regularisers_and_constraints_act_as_in_keras(train, strategy):
    options = {"learning_rate": 0.1, "warmup": 0, "weight_decay": 0, "clip_norm": 0}
    found = train("own_models:penalised", steps=4, strategy=strategy, **options)
    keras.utils.set_random_seed(0)
    inputs = {"x": keras.Input((3,), name="x")}
    model = keras.Model(inputs, own_models.penalised(inputs, 2))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(epsilon=1e-8), loss, jit_compile=False)
    for rate in (0.1, 0.075, 0.05, 0.025):
        model.optimizer.learning_rate = rate
        model.train_on_batch({"x": X}, Y)
    for ours, theirs in zip(found.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


def test_a_stage_changes_only_what_it_is_asked_to_and_only_for_itself(train, tmp_path):
    options = {"steps": 2, "learning_rate": 0.1, "precision": "bfloat16"}
    first = train("own_models:particular", "first", freeze_layers=1, dropout=0.5, **options)
    assert first.get_layer("drop").rate == 0.25
    assert first.get_layer("first").compute_dtype == "float32"
    network = Run.open(tmp_path / "first").network()
    network.configure("bfloat16", Kernels())
    dtypes = {
        name: network.model.get_layer(name).compute_dtype for name in ("first", "wide", "exact")
    }
    assert dtypes == {"first": "bfloat16", "wide": "float64", "exact": "float32"}

    second = train(tmp_path / "first", "second", **options)
    for name, moves in (("first", True), ("block", False), ("wide", True)):
        before, after = (model.get_layer(name).get_weights()[0] for model in (first, second))
        assert (before != after).any() == moves
    assert not second.get_layer("first").bias.numpy().any()


def test_a_format_1_run_thaws_too(tmp_path):
    model = tfpipe.load_model(support.FIXTURES / "format-1-own-model" / "first")
    assert len(model.trainable_weights) == 4


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("with_code", "could never be opened again"),
        ("with_unregistered", "could never be opened again"),
        ("with_probabilities", "must return logits"),
        ("with_softmax_op", "must return logits"),
    ],
)
def test_a_model_that_would_waste_the_training_is_refused_first(train, tmp_path, name, message):
    with pytest.raises(UserError, match=message):
        train(f"own_models:{name}")
    assert not (tmp_path / "run").exists()


def test_a_run_cannot_run_code(train, tmp_path):
    train("own_models:dense", steps=1)
    inputs = {"x": keras.Input((3,), name="x")}
    keras.Model(inputs, own_models.with_code(inputs, 2)).save(tmp_path / "run/model/model.keras")
    with pytest.raises(UserError, match="Cannot load the run's model"):
        tfpipe.load_model(tmp_path / "run")


def test_batch_norm_stays_frozen_in_a_second_picture_stage(tmp_path):
    pytest.importorskip("keras_hub")
    frame = pd.DataFrame(
        {"image": [tf.io.encode_png(support.photo(n)).numpy() for n in range(4)], "y": [0, 1] * 2}
    )
    support.convert(tmp_path, frame, {"image": {"kind": "image", "size": 32}, "y": "label"})
    options = {"target": "y", "steps": 1, "batch_size": 4, "precision": "float32"}
    with pytest.raises(UserError, match="'image' has none"):
        tfpipe.load(tmp_path / "shards", augment="crop")
    statistics = []
    for model, name in (("timm/resnet18.a1_in1k", "first"), (tmp_path / "first", "second")):
        tfpipe.train(tmp_path / "shards", tmp_path / name, model=model, **options)
        layers = all_layers(tfpipe.load_model(tmp_path / name))
        norms = [each for each in layers if isinstance(each, keras.layers.BatchNormalization)]
        statistics.append(np.concatenate([w for each in norms for w in each.get_weights()]))
    np.testing.assert_array_equal(*statistics)


def test_a_short_float16_run_that_never_updates_is_an_error(train):
    with pytest.raises(UserError, match="stopped being finite"):
        train("own_models:dense", steps=3, precision="float16", loss=lambda _, x: x[:, 0] * np.nan)


def test_only_known_layers_are_read_in_bfloat16():
    class Own(keras.layers.Layer):
        def build(self, shape):
            self.table = self.add_weight((2, 2), autocast=False)

        def call(self, x):
            return x

    inputs, exact = keras.Input((2,)), keras.layers.Dense(2)
    network = Network(keras.Model(inputs, exact(Own()(keras.layers.Dense(2)(inputs)))), [exact])
    network.configure("bfloat16", Kernels())
    found = [network.dtypes_read()[id(weight)] for weight in network.model.weights]
    assert found == ["bfloat16"] + ["float32"] * 4
