"""The steps under TPUStrategy, as far as they go without a TPU or a resolver."""

import pytest
import support

from tfpipe.plumbing import runtime

# Marks that the graph rewrite removes before compiling.
STRUCTURE = {"TPUReplicateMetadata", "TPUReplicatedInput", "TPUReplicatedOutput"}


@pytest.mark.parametrize("hosts", [1, 2])
def test_every_step_traces_statically_under_tpu_strategy(reviews, rich, tmp_path, hosts):
    families = {"bert": "toxic", "roberta": "lang", "xlm-roberta": "tags", "distilbert": "toxic"}
    families |= dict(
        list(zip(support.NEWER_FAMILIES, ["toxic", "lang", "toxic", "tags"], strict=True))[
            hosts - 1 :: 2
        ]
    )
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
    if runtime.has_tpu_wheel():
        for number in range(4):
            (tmp_path / "in" / str(number % 2)).mkdir(parents=True, exist_ok=True)
            support.photo(number).save(tmp_path / "in" / str(number % 2) / f"{number}.jpg")
        features = {"path": "image", "folder": "label"}
        support.convert(tmp_path, {"folder": "in"}, features, spec={"holdout": 0.5})
        backbones = ["timm/resnet18.a1_in1k", "google/vit-base-patch16-224"]
        jobs.append((tmp_path / "shards", backbones[hosts - 1], "folder"))
    else:  # The whole matrix runs in the TPU set-up's environment, which has the kernel registry.
        jobs = jobs[hosts : hosts + 1]
    script = support.ROOT / "tests" / "backends" / "trace_tpu.py"
    program = f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')"
    report = support.run_python(
        program, hosts, tmp_path / "run", *(part for job in jobs for part in job)
    )
    assert len(report) == len(jobs)
    if runtime.has_tpu_wheel() and hosts == 1:
        assert all(step["clusters"] == step["shapes"] for step in report[jobs[1][1]].values())
    for steps in report.values():
        assert steps["training"]["summed"] == ["bfloat16"]
        for step in steps.values():
            assert "TPUReplicateMetadata" in step["ops"]
            assert "XlaSetDynamicDimensionSize" not in step["ops"]
            assert step["dynamic"] == []
            assert step["programs"] == step["shapes"]
            assert "TPUReplicateMetadata" not in step["outside_the_loop"]
            if runtime.has_tpu_wheel():
                assert set(step["unlisted"]) <= STRUCTURE
