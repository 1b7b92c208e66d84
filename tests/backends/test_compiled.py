"""TensorFlow's steps for accelerators, run on logical CPUs."""

import keras
import numpy as np
import pytest
import support
import tensorflow as tf
from tensorflow.python.eager import context

import tfpipe
from tfpipe import backends
from tfpipe.backends.tensorflow import distributing, hardware, stepping
from tfpipe.backends.tensorflow.hardware import Hardware
from tfpipe.loader.opening import Shards
from tfpipe.plumbing import runtime
from tfpipe.plumbing.importing import Functions
from tfpipe.recipe import Recipe
from tfpipe.training import session

READS = ("ReadVariableOp", "ResourceGather")
OPTIONS = {"target": "rich,tone,amount,marks", "weight": "w", "inputs": "text,price,lang"}
OPTIONS |= {"batch_size": 8, "buckets": 2, "accumulate": 3, "epochs": 2, "ramp_epochs": 1}
OPTIONS |= {"dropout": 0, "learning_rate": 1e-3, "clip_norm": 0.05, "precision": "float32"}

# TensorFlow may stall on freeing a distributed iterator: for up to its age, or a minute.
pytestmark = pytest.mark.usefixtures("own_objects")


@pytest.mark.slow
@pytest.mark.skipif(runtime.has_tpu_wheel(), reason="the TPU wheel has no XLA for the CPU")
@pytest.mark.parametrize(("strategy", "accumulate"), [("single", 1), ("mirrored", 3)])
def test_the_step_that_xla_compiles_equals_the_uncompiled(
    rich, tiny_bert, tmp_path, monkeypatch, strategy, accumulate
):
    options = OPTIONS | {"model": tiny_bert, "accumulate": accumulate}
    expected = tfpipe.train(rich / "shards", tmp_path / "plain", **options)
    monkeypatch.setattr(backends, "choose", lambda *_: support.hardware("GPU", strategy))
    pieces, as_piece = [], Hardware.as_piece
    monkeypatch.setattr(Hardware, "as_piece", lambda *a: pieces.append(as_piece(*a)) or pieces[-1])
    found = tfpipe.train(rich / "shards", tmp_path / "compiled", **options)
    assert len(pieces) >= 4  # Two shapes, the update and validation.
    assert all(each._jit_compile and each.experimental_get_tracing_count() for each in pieces)
    graphs = [trace.graph for each in pieces for trace in each._list_all_concrete_functions()]
    reads = [op for graph in graphs for op in graph.get_operations() if op.type in READS]
    assert {op.get_attr("dtype") for op in reads} == {tf.float32}  # A GPU holds no int32 variable.
    np.testing.assert_allclose(
        *(support.weights_of(tmp_path / name) for name in ("compiled", "plain")), atol=1e-5
    )
    assert found["train"]["examples"] == 406
    assert found["validation"]["rows"] == 77
    assert found["validation"]["loss"] == pytest.approx(expected["validation"]["loss"], abs=1e-5)


def crossing_batches(graphs):
    """Tensors that come from an iterator, and are then sent on with nothing computed."""
    passing = {"Identity", "EnsureShape", "Switch", "Enter", "Merge", "_SwitchN"}
    found = []
    for graph in graphs:
        nodes = {node.name: node for node in graph.node}
        for node in graph.node:
            for name in node.input:
                source = direct = nodes.get(name.partition(":")[0])
                while source and source.op in passing:
                    source = nodes.get(source.input[0].partition(":")[0])
                if source and source.op == "IteratorGetNext" and direct.device != node.device:
                    found.append(node.name)
    return found


@pytest.mark.parametrize("device", ["CPU", "TPU"], ids=["dynamic", "static"])
def test_no_batch_crosses_between_devices(reviews, tmp_path, monkeypatch, device):
    def executed():
        recipe = Recipe(model="own_models:mean_id", target=("toxic",), batch_size=8, buckets=2)
        hardware = support.hardware(device, "mirrored")
        shards = Shards.open(reviews / "shards")
        loop = session.prepare(shards, str(tmp_path), recipe, hardware, Functions())
        loop.stepper.start(0)
        with context.collect_graphs() as graphs:
            loop.stepper.learn()
            assert loop.stepper.take_totals()[0].rows == 8
        return graphs

    def on_the_first_device(batches, shape, strategy):
        batch = distributing.next_batch(batches, shape, strategy)
        with tf.device("CPU:0"):
            return tf.nest.map_structure(lambda x: x + 0 * x, batch, expand_composites=True)

    graphs = executed()
    readers = {n.device for graph in graphs for n in graph.node if n.op == "IteratorGetNext"}
    assert (len(readers), crossing_batches(graphs)) == (2, [])
    monkeypatch.setattr(stepping, "next_batch", on_the_first_device)
    assert crossing_batches(executed())


def test_an_accelerator_runs_many_steps_a_call(reviews, tiny_bert, tmp_path):
    recipe = Recipe(model=tiny_bert, target=("toxic",), batch_size=2, buckets=1)
    shards, hardware = Shards.open(reviews / "shards"), support.hardware("TPU")
    stepper = session.prepare(shards, str(tmp_path), recipe, hardware, Functions()).stepper
    stepper.start(0)
    calls, traced = [], stepper.traced_steps
    stepper.traced_steps = lambda *given: calls.append(len(given[1])) or traced(*given)
    for _ in range(60):
        stepper.learn()
    assert (stepper.take_totals()[0].rows, calls) == (120, [25, 25, 10])


def test_tensorflows_own_view_of_the_gpus_decides(monkeypatch):
    def started(found, visible):
        monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a GPU"])
        monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["a GPU"] * visible)
        made = hardware.start("auto", "auto", found, [])
        return made.device, made.compiles

    known = support.hardware("GPU").accelerator
    assert started(known, 1) == ("GPU", True)
    assert started(known, 0) == ("CPU", False)
    assert started(support.hardware().accelerator, 1) == ("GPU", False)


def test_a_gpu_leaves_uncompiled_what_xla_cannot_take():
    own, norm = keras.layers.Dense(1), keras.layers.BatchNormalization(synchronized=True)
    one, two = (support.hardware("GPU", name) for name in ("single", "mirrored"))
    assert [each.for_layers([own, norm]).compiles for each in (one, two)] == [True, False]
    own.supports_jit = False
    assert not one.for_layers([own]).compiles


@pytest.mark.slow
def test_a_compiled_predictor_equals_the_uncompiled_one(reviews, tmp_path, monkeypatch):
    run, texts = support.tiny_run(reviews, tmp_path, "deberta-v2"), support.review_table(5, 0).text
    expected = tfpipe.Predictor(run, precision="float32")(texts)
    monkeypatch.setattr(backends, "choose", lambda *_: support.hardware("GPU"))
    np.testing.assert_allclose(
        tfpipe.Predictor(run)(texts).iloc[:, 1:], expected.iloc[:, 1:], atol=1e-5
    )
