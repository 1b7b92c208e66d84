"""What is made of a machine's devices. They are files and programs that the tests write."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError, backends
from tfpipe.backends.tensorflow import strategies
from tfpipe.plumbing import accelerators, launcher, runtime

CARDS = ["0, GPU-aa, 15360, 7.5, Tesla T4", "1, GPU-bb, 81559, 9.0, NVIDIA H100, PCIe"]


@pytest.fixture(autouse=True)
def no_strategy(monkeypatch):
    monkeypatch.setattr(strategies, "make", lambda name: pytest.fail(f"{name} was about to start"))


@pytest.fixture
def chip(tmp_path, monkeypatch):
    (tmp_path / "0000:00:04.0").mkdir()
    (tmp_path / "0000:00:04.0" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "0000:00:04.0" / "device").write_text("0x0063\n")
    monkeypatch.setattr(accelerators, "PCI_DEVICES", tmp_path)
    return tmp_path / "0000:00:04.0"


@pytest.fixture
def nvidia(tmp_path, monkeypatch):
    def install(lines, status=0):
        program = tmp_path / "nvidia-smi"
        program.write_text(
            "#!/bin/sh\n" + "".join(f"echo '{n}'\n" for n in lines) + f"exit {status}"
        )
        program.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install


def installed(monkeypatch, *packages):
    monkeypatch.setattr(runtime, "find_spec", lambda name: name in ("tensorflow", *packages))
    monkeypatch.setattr(runtime, "has_tpu_wheel", lambda: "tpu-wheel" in packages)


def choose(*paths):
    return backends.choose("auto", "auto", "auto", list(paths))


def test_a_chip_that_tensorflow_cannot_drive_gives_the_fix(chip, monkeypatch):
    installed(monkeypatch)
    with pytest.raises(UserError, match="TPU v5e.*setup_tpu_vm.sh"):
        choose()
    installed(monkeypatch, "jax", "libtpu")
    with pytest.raises(UserError, match="KERAS_BACKEND=jax"):
        choose()
    installed(monkeypatch, "tpu-wheel")
    (chip / "device").write_text("0x0076\n")
    with pytest.raises(UserError, match=r"TPU7x.*\[jax-tpu\]"):
        choose()
    (chip / "device").write_text("0x0042\n")  # Google's network card.
    assert accelerators.find().kind == "CPU"


@pytest.mark.parametrize(
    ("name", "packages", "tensorflow_sees_it", "expected"),
    [
        ("CPU", ["jax", "libtpu"], False, "tensorflow"),
        ("TPU v5e", ["jax", "libtpu", "tpu-wheel"], False, "tensorflow"),
        ("TPU v5e", ["jax", "libtpu"], False, "jax"),
        ("TPU v5e", ["jax"], False, "tensorflow"),
        ("TPU7x", ["jax", "libtpu", "tpu-wheel"], False, "jax"),
        ("GPU", ["jax", "jax_cuda12_plugin"], True, "tensorflow"),
        ("GPU", ["jax", "jax_cuda13_plugin"], False, "jax"),
        ("GPU", ["jax"], False, "tensorflow"),
    ],
)
def test_auto_takes_jax_only_where_it_alone_can_drive(
    monkeypatch, name, packages, tensorflow_sees_it, expected
):
    installed(monkeypatch, *packages)
    monkeypatch.setattr(runtime, "_SEES_A_GPU", f"raise SystemExit({not tensorflow_sees_it})")
    assert runtime.best_backend(accelerators.Accelerator(name[:3], name, True)) == expected


def test_a_process_has_one_back_end(trained, reviews):
    with pytest.raises(UserError, match="already runs on tensorflow.*KERAS_BACKEND=jax"):
        tfpipe.predict(trained, reviews / "test.csv", backend="jax")
    with pytest.raises(UserError, match="Did you mean 'jax'"):
        tfpipe.evaluate(trained, reviews / "shards", backend="jaxx")


def test_a_pod_needs_shared_paths_and_its_packages(monkeypatch):
    monkeypatch.setenv("TPU_NAME", "my-pod")
    installed(monkeypatch, "tpu-wheel")
    with pytest.raises(UserError, match="cannot all reach /data/shards"):
        choose("ram://run", "/data/shards")
    monkeypatch.setattr(strategies, "find_spec", lambda name: None)
    with pytest.raises(UserError, match="google-api-python-client"):
        choose()


@pytest.mark.skipif(not runtime.has_tpu_wheel(), reason="not the TPU set-up's environment")
def test_the_tpu_set_up_has_what_finds_a_pod():
    from tensorflow.python.tpu.client import client

    assert client._GOOGLE_API_CLIENT_INSTALLED


def test_a_tpu_that_does_not_start_says_why(monkeypatch):
    def refuse(tpu):
        raise tf.errors.InternalError(None, None, "already in use by process 7")

    monkeypatch.setattr(tf.config, "list_physical_devices", lambda kind: ["a chip"])
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", refuse)
    with pytest.raises(UserError, match="did not start.*in use by process 7"):
        strategies._tpu_strategy()


def test_a_host_loads_the_plug_in_and_a_pods_coordinator_does_not(chip, monkeypatch):
    installed(monkeypatch, "tpu-wheel", "libtpu")
    libtpu = SimpleNamespace(get_library_path=lambda: "/lib/libtpu.so")
    monkeypatch.setitem(sys.modules, "libtpu", libtpu)
    variables = runtime.tensorflow_variables(accelerators.find())
    assert variables["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/lib/libtpu.so"
    monkeypatch.setenv("TPU_NAME", "my-pod")
    variables = runtime.tensorflow_variables(accelerators.find())
    assert (variables["TPU_LOAD_LIBRARY"], "PJRT_DEVICE" in variables) == ("0", False)


def test_a_runtime_that_dies_in_the_import_is_heard(nvidia, tmp_path):
    nvidia(CARDS)
    (tmp_path / "tensorflow.py").write_text("import os; os.write(2, b'no device'); os._exit(1)")
    variables = {k: v for k, v in os.environ.items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    command = [sys.executable, "-c", "import tfpipe.models"]
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.stderr == "no device"


def test_gpus_are_those_that_are_visible(nvidia, monkeypatch):
    nvidia(CARDS)
    found = accelerators.find()
    assert (found.gpus, found.memory, found.has_bfloat16) == (("GPU-aa", "GPU-bb"), 15 << 30, False)
    for visible in ("1", "GPU-b"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
        found = accelerators.find()
        assert (found.gpus, found.name, found.has_bfloat16) == ((visible,), CARDS[1][23:], True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1")
    assert accelerators.find().memory < 2 << 30
    for hidden in ("", "-1,0", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert accelerators.find().kind == "CPU"


@pytest.mark.skipif(bool(tf.config.list_physical_devices("GPU")), reason="this GPU is usable")
def test_an_unusable_gpu_is_an_error_with_the_fix(nvidia, reviews, tmp_path):
    nvidia(CARDS)
    with pytest.raises(UserError, match=r"Tesla T4.*\[cuda\].*CUDA_VISIBLE_DEVICES"):
        tfpipe.train(reviews / "shards", tmp_path / "run", target="toxic")
    assert not (tmp_path / "run").exists()


def test_a_broken_driver_is_an_error_only_beside_a_gpu(nvidia, monkeypatch, tmp_path):
    nvidia(["Driver/library version mismatch"], status=18)
    monkeypatch.setattr(accelerators, "GPU_DEVICE", tmp_path)
    with pytest.raises(UserError, match="version mismatch"):
        accelerators.find()
    monkeypatch.setattr(accelerators, "GPU_DEVICE", tmp_path / "none")
    assert accelerators.find().kind == "CPU"


def test_local_workers_each_take_their_own_gpus(nvidia, monkeypatch):
    nvidia(CARDS)
    started = []

    def start(command, env):
        started.append(env["CUDA_VISIBLE_DEVICES"])
        return SimpleNamespace(poll=int, kill=int, wait=int)

    accelerators.find()
    monkeypatch.setattr(
        launcher, "subprocess", SimpleNamespace(**vars(subprocess) | {"Popen": start})
    )
    monkeypatch.setattr(launcher.signal, "signal", lambda *_: None)
    assert (launcher.launch([], 2), started) == (0, ["GPU-aa", "GPU-bb"])
    with pytest.raises(UserError, match="2 GPU.*3 workers"):
        launcher.launch([], 3)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    assert [each["CUDA_VISIBLE_DEVICES"] for each in launcher.gpu_shares(2)] == ["4,5", "6,7"]


def test_a_clusters_chief_comes_first(monkeypatch):
    cluster = {"worker": ["b:1", "c:1"], "chief": ["a:1"]}
    for task, number in (("chief", 0), ("worker", 1)):
        config = {"cluster": cluster, "task": {"type": task, "index": 0}}
        monkeypatch.setenv("TF_CONFIG", json.dumps(config))
        assert accelerators.cluster() == (["a:1", "b:1", "c:1"], number)


def test_the_loader_alone_keeps_off_other_devices(reviews):
    """A second CPU stands in for the GPU that TensorFlow would prefer."""
    program = """
import json, os, sys, tensorflow as tf, tfpipe
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
with tf.device("CPU:1"):
    batches = tfpipe.load(sys.argv[1], batch_size=8, balance="toxic")
device = next(iter(batches))["toxic"].device[-5:]
print(json.dumps([device, os.environ["TF_FORCE_GPU_ALLOW_GROWTH"]]))
"""
    variables = {k: v for k, v in os.environ.items() if k != "TF_FORCE_GPU_ALLOW_GROWTH"}
    assert support.run_python(program, reviews / "shards", env=variables) == ["CPU:0", "true"]
