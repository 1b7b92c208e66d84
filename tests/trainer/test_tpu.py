"""Every check of the TPU path that needs no TPU. No test here builds a TPU resolver."""

import sys
from types import SimpleNamespace

import pytest
import support

from tfpipe import UserError
from tfpipe.backends.tensorflow import hardware
from tfpipe.plumbing import runtime

# Marks that the graph rewrite removes before compiling.
STRUCTURE = {"TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput"}


@pytest.mark.parametrize("hosts", [1, 2])
def test_every_step_traces_statically_under_tpu_strategy(reviews, rich, tmp_path, hosts):
    families = {"bert": "toxic", "roberta": "lang", "xlm-roberta": "tags", "distilbert": "toxic"}
    jobs = [
        (reviews / "shards", support.write_tiny_model(tmp_path / name, name), target)
        for name, target in families.items()
    ]
    every_task = (
        rich / "shards",
        support.write_tiny_model(tmp_path / "all"),
        "rich,tone,price,marks",
    )
    jobs += [every_task] * (hosts == 1)
    if hardware._has_tpu_wheel():
        for number in range(4):
            (tmp_path / "in" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            support.photo(number).save(tmp_path / "in" / str(number % 2) / f"{number}.jpg")
        features = {"path": "image", "folder": "label"}
        support.convert(tmp_path, {"folder": "in"}, features, spec={"holdout": 0.5})
        backbones = ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"]
        jobs.append((tmp_path / "shards", backbones[hosts - 1], "folder"))
    else:  # The whole matrix runs in the TPU set-up's environment, which has the kernel registry.
        jobs = jobs[hosts : hosts + 1]
    script = support.ROOT / "tests" / "trainer" / "trace_tpu.py"
    program = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    report = support.run_python(
        program, hosts, tmp_path / "run", *(part for job in jobs for part in job)
    )
    assert len(report) == len(jobs)
    for steps in report.values():
        assert "CrossReplicaSum" in steps.get("update", steps["training"])["ops"]
        for step in steps.values():
            assert "TPUReplicateMetadata" in step["ops"]
            assert "XlaSetDynamicDimensionSize" not in step["ops"]
            assert step["dynamic"] == []
            assert step["traces"] == step["shapes"]
            if hardware._has_tpu_wheel():
                assert set(step["unlisted"]) <= STRUCTURE


@pytest.fixture
def chip(tmp_path, monkeypatch):
    (tmp_path / "0000:00:04.0").mkdir()
    (tmp_path / "0000:00:04.0" / "vendor").write_text("0x1ae0\n")
    (tmp_path / "0000:00:04.0" / "device").write_text("0x0063\n")
    monkeypatch.setattr(runtime, "PCI_DEVICES", tmp_path)
    return tmp_path / "0000:00:04.0"


@pytest.fixture(autouse=True)
def no_strategy(monkeypatch):
    monkeypatch.setattr(hardware, "_make", lambda name: pytest.fail(f"{name} was about to start"))


def test_a_chip_beside_the_plain_wheel_gives_the_fix(chip, monkeypatch):
    monkeypatch.setattr(hardware, "_has_tpu_wheel", lambda: False)
    with pytest.raises(UserError, match="setup_tpu_vm.sh"):
        hardware.choose("auto", "auto", [])
    (chip / "device").write_text("0x0042\n")  # Google's network card.
    assert not runtime.has_tpu_chip()


def test_a_pod_refuses_a_local_path(monkeypatch):
    monkeypatch.setenv("TPU_NAME", "my-pod")
    with pytest.raises(UserError, match="cannot all reach /data/shards"):
        hardware.choose("auto", "auto", ["ram://run", "/data/shards"])


def test_a_host_loads_the_plug_in_and_a_pods_coordinator_does_not(chip, monkeypatch):
    libtpu = SimpleNamespace(get_library_path=lambda: "/lib/libtpu.so", __spec__=True)
    monkeypatch.setitem(sys.modules, "libtpu", libtpu)
    assert runtime.accelerator_environment()["TF_PLUGGABLE_DEVICE_LIBRARY_PATH"] == "/lib/libtpu.so"
    monkeypatch.setenv("TPU_NAME", "my-pod")
    variables = runtime.accelerator_environment()
    assert (variables["TPU_LOAD_LIBRARY"], "PJRT_DEVICE" in variables) == ("0", False)
