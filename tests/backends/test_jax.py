"""The JAX back end beside TensorFlow's. Keras has one back end a process, so JAX gets its own."""

import json
import os
import shutil
import signal
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
from tfpipe.plumbing import launcher

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not find_spec("jax"), reason="needs [jax]")]

EXACT = {"precision": "float32"}
ALIKE = {"dropout": 0, "accumulate": 2, "batch_size": 16, "clip_norm": 0.05, **EXACT}


def environment(devices, **more):
    paths = [str(support.ROOT / "tests"), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    variables = {"JAX_NUM_CPU_DEVICES": devices, "PYTHONPATH": os.pathsep.join(paths), **more}
    return os.environ | {name: str(value) for name, value in variables.items()}


def on_jax(calls, devices=8, hosts=1, **variables):
    """The chief's report."""
    script = support.ROOT / "tests" / "backends" / "on_jax.py"
    cluster, workers = {"worker": launcher.free_addresses(hosts)}, []
    for number in range(hosts):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": number}})
        workers.append(
            subprocess.Popen(
                [sys.executable, script, json.dumps(calls, default=str)],
                env=environment(devices, TF_CONFIG=config, **variables),
                stdout=subprocess.DEVNULL if number else subprocess.PIPE,
            )
        )
    try:
        output = workers[0].communicate(timeout=500)[0]
        assert [worker.wait(30) for worker in workers] == [0] * hosts
    finally:
        for worker in workers:
            worker.kill()
    return json.loads(output.splitlines()[-1])


def keras_weights(run):
    return np.concatenate([each.ravel() for each in tfpipe.load_model(run).get_weights()])


def text_job(request, folder):
    options = {"target": "rich,tone,amount,marks", "weight": "w", "soft_labels": True}
    options |= {"epochs": 2, "ramp_epochs": 1, "buckets": 2, "learning_rate": 1e-3}
    options["model"] = request.getfixturevalue("tiny_bert")
    return request.getfixturevalue("rich") / "shards", options, support.weights_of


def picture_job(request, folder):
    for number in range(44):
        support.photo(number).save(folder / f"{number}.png")
    table = pd.DataFrame({"n": range(44)}).assign(path=lambda t: t.n.astype(str) + ".png")
    features = {"path": {"kind": "image", "size": 32}, "y": "label", "n": "number"}
    support.convert(folder, table.assign(y=table.n % 3), features, spec={"holdout": 0.2})
    options = {"target": "y,n", "steps": 3, "learning_rate": 2e-5, "augment": "flip"}
    return folder / "shards", options | {"model": "timm/resnet18.a1_in1k"}, keras_weights


def custom_job(request, folder):
    """Keras draws other first weights on each back end, so all go on from one run."""
    x = np.random.default_rng(0).normal(3, 1, (150, 16))
    table = pd.DataFrame({"x": list(x), "y": x[:, 0] > 3.5, "n": 100 * x[:, 1]})
    features = {"x": {"kind": "array", "shape": [16]}, "y": "label", "n": "number"}
    support.convert(folder, table, features, spec={"holdout": 0.2})
    options = {"target": "y,n", "epochs": 2}
    tfpipe.train(folder / "shards", folder / "first", model="own_models:regularised", **options)
    return folder / "shards", options | {"model": str(folder / "first")}, keras_weights


@pytest.mark.parametrize("job", [text_job, picture_job, custom_job])
def test_jax_reaches_tensorflows_weights_and_each_opens_the_others_run(request, tmp_path, job):
    shards, options, weights_of = job(request, tmp_path)
    options |= ALIKE
    expected = tfpipe.train(shards, tmp_path / "tensorflow", **options)
    scored = {"split": "validation", **EXACT}
    predicted = tfpipe.predict(tmp_path / "tensorflow", shards, **scored).select_dtypes("number")
    for devices, hosts in ((8, 1), (2, 2)):
        run = tmp_path / f"jax-{hosts}"
        calls = [
            ("train", (shards, run), options),
            ("predict", (tmp_path / "tensorflow", shards), scored),
        ]
        training, prediction = on_jax(calls, devices, hosts)
        found = training["result"]
        assert f"on JAX, {devices * hosts} CPU replicas" in found["train"]["hardware"]
        assert found["train"]["examples"] == expected["train"]["examples"]
        np.testing.assert_allclose(weights_of(run), weights_of(tmp_path / "tensorflow"), atol=1e-5)
        assert found["validation"]["loss"] == pytest.approx(
            expected["validation"]["loss"], abs=1e-5
        )
        theirs = pd.DataFrame(prediction["result"])[predicted.columns]
        np.testing.assert_allclose(theirs, predicted, rtol=1e-5, atol=1e-5)
        assert len(training["lowered"]) >= 3  # A batch, an update and a validation.
        assert prediction["lowered"]
    ours = tfpipe.predict(run, shards, **scored)[predicted.columns]
    np.testing.assert_allclose(ours, predicted, rtol=1e-4, atol=1e-5)


def test_each_back_end_exports_the_others_run(reviews, trained, tmp_path):
    pytest.importorskip("tensorflow_text")
    import keras
    import tensorflow as tf

    formats, own = ("keras", "transformers", "saved-model"), tmp_path / "own"
    options = {"model": trained, "target": "toxic", "steps": 1, "buckets": 1, **EXACT}
    calls = [("export", (trained, tmp_path / f"trained-{f}"), {"format": f}) for f in formats]
    scoring = ("evaluate", (trained, reviews / "shards"), EXACT)
    report = on_jax([*calls, ("train", (reviews / "shards", own), options), scoring], devices=1)
    assert report[-1]["result"]["loss"] == pytest.approx(
        tfpipe.evaluate(trained, reviews / "shards", **EXACT)["loss"], abs=1e-6
    )
    for each in formats:
        tfpipe.export(own, tmp_path / f"own-{each}", format=each)
    texts = pd.read_csv(reviews / "validation.csv").text
    for name, run in (("trained", trained), ("own", own)):
        expected = tfpipe.predict(run, reviews / "validation.csv", **EXACT).toxic
        loaded = tf.saved_model.load(tmp_path / f"{name}-saved-model")
        np.testing.assert_allclose(loaded.serve(texts.tolist())[:, 1], expected, atol=1e-5)
        stored = keras.saving.load_model(tmp_path / f"{name}-keras" / "model.keras").get_weights()
        keras.tree.map_structure(
            np.testing.assert_array_equal, stored, tfpipe.load_model(run).get_weights()
        )
        written = tmp_path / f"{name}-transformers" / "model.safetensors"
        assert written.read_bytes() == (run / "model" / "model.safetensors").read_bytes()


def test_a_killed_run_resumes_exactly_or_on_other_devices(reviews, tiny_bert, tmp_path):
    options = {"model": tiny_bert, "target": "toxic", "batch_size": 16, "buckets": 1, **EXACT}
    options |= {"epochs": 12, "accumulate": 2, "checkpoint_steps": 4, "eval_split": "none"}
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]

    def start(run, workers=1):
        given = [reviews / "shards", "-o", run, "--backend=jax", f"--local-workers={workers}"]
        command = [*support.COMMAND, "train", *given, *flags]
        return subprocess.Popen(command, env=environment(2 // workers))

    def stopped(run, workers, number):
        target = support.saved_update(run)
        with start(run, workers) as process:
            support.wait_until(lambda: support.saved_update(run) > target, process)
            os.kill(support.children(process)[-1], number)
        return process.returncode

    whole, run, moved = (tmp_path / name for name in ("whole", "run", "moved"))
    assert stopped(run, 1, signal.SIGKILL) == 137
    shutil.copytree(run, moved)
    assert [start(each).wait(300) for each in (run, whole)] == [0, 0]
    np.testing.assert_array_equal(support.weights_of(run), support.weights_of(whole))
    assert stopped(moved, 2, signal.SIGTERM) == 143
    found = tfpipe.train(reviews / "shards", moved, **options)["train"]
    assert (found["examples"], "TensorFlow" in found["hardware"]) == (12 * 203, True)


def test_a_second_fold_compiles_nothing(rich, tiny_bert, tmp_path):
    """Each fold has its own class rates, target units, scale of columns, schedule and seed."""
    options = {"model": tiny_bert, "target": "rich,price", "inputs": "text,amount", "buckets": 1}
    options |= {"precision": "bfloat16", "pooling": "mean", "gradient_checkpointing": True}
    first, second = (
        on_jax(
            [("train", (rich / "shards", tmp_path / str(k)), options | {"fold": k, "seed": k})],
            devices=2,
            XDG_CACHE_HOME=tmp_path,
        )[0]
        for k in range(2)
    )
    assert first["compiled"] >= 2
    assert second["compiled"] == 0
    assert any((tmp_path / "tfpipe" / "jax").iterdir())
    assert {"all_gather bf16", "reduce_scatter bf16"} <= set(first["lowered"][0])


def test_replicas_drop_different_values_and_large_numbers_are_refused(tmp_path):
    frame = pd.DataFrame({"x": [[1.0] * 2000] * 3, "y": [0, 1, 2], "n": 2**40})
    features = {"x": {"kind": "array", "shape": [2000]}, "y": "label"}
    support.convert(tmp_path, frame, features | {"n": {"kind": "number", "dtype": "int64"}})
    options = {"model": "own_models:dropping", "target": "y", "balance": "none", "batch_size": 2}
    options |= {"steps": 1, "inputs": "x", "profile_steps": "1,1"}
    on_jax([("train", (tmp_path / "shards", tmp_path / "run"), options)], devices=2)
    kernel, _ = tfpipe.load_model(tmp_path / "run").get_weights()
    # Half would stay at zero if both replicas had one mask.
    assert (kernel[:, 0] == 0).mean() == pytest.approx(0.25, abs=0.04)
    assert any((tmp_path / "run" / "logs").rglob("*.xplane.pb"))
    flags = ["--target=y", "--inputs=n", "--backend=JAX", "--import=own_models"]
    command = [*support.COMMAND, "train", tmp_path / "shards", "-o", tmp_path / "large", *flags]
    done = subprocess.run(command, env=environment(1), capture_output=True, text=True)
    assert (done.returncode, "past 32 bits" in done.stderr) == (2, True)


def test_dropout_keeps_the_mean_and_differs_by_seed():
    program = """
import json, numpy as np
from tfpipe.backends.jax.hardware import JaxKernels
from keras import ops
seeds = ops.array([[0, 0], [1, 0]], "uint32")
a, b = (np.array(JaxKernels().dropout(ops.ones(10**5), 0.25, seed)) for seed in seeds)
print(json.dumps([float(x) for x in (a.mean(), (a == 0).mean(), ((a == 0) & (b == 0)).mean())]))
"""
    assert support.run_python(program) == pytest.approx([1, 0.25, 0.0625], abs=0.006)


def test_the_step_runs_on_numpy_batches_without_tensorflow():
    program = """
import json, sys
sys.modules["tensorflow"] = None  # As if it were not installed.
import gpu_suite
print(json.dumps(gpu_suite.time_tfpipe(gpu_suite.SIZES["rehearsal"])["losses"]))
"""
    first, second = support.run_python(program, cwd=support.ROOT / "benchmarks")
    assert second < first == pytest.approx(np.log(2), abs=0.02)


def test_all_hosts_start_from_the_chiefs_weights(tmp_path):
    x = np.random.default_rng(0).normal(size=(80, 4))
    features = {"x": {"kind": "array", "shape": [4]}, "y": "label"}
    table = pd.DataFrame({"x": list(x), "y": x[:, 0] > 0})
    support.convert(tmp_path, table, features, spec={"holdout": 0.5})
    places, options = (
        (tmp_path / "shards", tmp_path / "run"),
        {"model": "own_models:early", **EXACT},
    )
    (training,) = on_jax([("train", places, options | {"steps": 1})], devices=1, hosts=2)
    # Both hosts predicted for the first, and only the chief's model is in the second.
    assert training["result"]["validation"]["loss"] == pytest.approx(
        tfpipe.evaluate(*places[::-1], **EXACT)["loss"], abs=1e-6
    )


def test_the_newer_families_make_the_same_update_and_a_predictor_the_same_numbers(
    reviews, tmp_path
):
    options = {
        "target": "lang",
        "steps": 2,
        "buckets": 1,
        "dropout": 0,
        "eval_split": "none",
        **EXACT,
    }
    texts, calls = support.review_table(5, 0).text.tolist(), []
    for family in support.NEWER_FAMILIES:
        own = options | {"model": support.write_tiny_model(tmp_path / family, family)}
        tfpipe.train(reviews / "shards", tmp_path / f"{family}-tensorflow", **own)
        calls.append(("train", (reviews / "shards", tmp_path / f"{family}-jax"), own))
    run = tmp_path / "deberta-v2-tensorflow"
    *trainings, called = on_jax([*calls, ("Predictor", (run, texts), EXACT)], devices=2)
    for family, training in zip(support.NEWER_FAMILIES, trainings, strict=True):
        assert training["lowered"]
        found, expected = (
            support.weights_of(tmp_path / f"{family}-{each}") for each in ("jax", "tensorflow")
        )
        np.testing.assert_allclose(found, expected, atol=1e-5)
    expected = tfpipe.Predictor(run, **EXACT)(texts)
    pd.testing.assert_frame_equal(
        pd.DataFrame(called["result"]), expected, check_dtype=False, atol=1e-5
    )
