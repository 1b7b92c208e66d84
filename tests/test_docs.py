"""Runs the manual's `sh` and `python` blocks, in order, in one folder."""

import re
import shlex
import shutil

import pandas as pd
import pytest
import support
import tensorflow as tf
import test_data_specs

from tfpipe import cli
from tfpipe.backends.tensorflow import strategies
from tfpipe.spec.inferring import pretrained


def blocks(page, language):
    text = (support.ROOT / "docs" / f"{page}.md").read_text()
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    support.review_table(100, 0).to_csv("train.csv", index=False)
    support.review_table(9, 1)[["id", "text"]].rename(columns={"text": "content"}).to_csv(
        "test.csv"
    )
    (tmp_path / "spec.yaml").write_text(blocks("spec", "yaml")[0])
    for line in "".join(
        blocks("spec", "sh")
        + blocks("training", "sh")
        + blocks("prediction", "sh")
        + blocks("targets", "sh")
    ).splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0, line
    assert pd.read_csv("submission.csv").shape == (9, 2)

    # Two strategies in one process would give their collectives the same keys.
    strategy = strategies.make("mirrored")
    monkeypatch.setattr(tf.distribute, "MirroredStrategy", lambda: strategy)
    names = {}
    for code in blocks("loader", "python"):
        exec(code, names)
    assert set(names["texts"]) < set(pd.read_csv("train.csv").text)
    assert names["optimizer"].iterations == 2
    assert {tuple(batch["ids"].shape) for batch in names["batches"]} <= {(16, 8), (16, 32)}
    exec(*blocks("training", "python"), names)
    assert names["study"].best_value > 0
    for code in blocks("prediction", "python"):
        exec(code, names)
    assert names["probabilities"][:, 1] == pytest.approx(names["scores"].toxic, abs=0.01)
    assert names["vectors"].shape == (1, 384)
    exec(*blocks("format", "python"), names)
    assert names["batch"]["toxic"].shape == tf.TensorShape([8])


def test_the_readmes_examples_run(tmp_path, monkeypatch, tiny_bert):
    """With a tiny text model, long trainings cut to one step, and the loop's first turn."""
    monkeypatch.chdir(tmp_path)
    large = "FacebookAI/xlm-roberta-base"
    for spec in shutil.copytree(support.ROOT / "data_specs", tmp_path / "data_specs").iterdir():
        spec.write_text(spec.read_text().replace(large, tiny_bert).replace("224", "48"))
    (tmp_path / "jigsaw").mkdir()
    test_data_specs.jigsaw_multilingual(tmp_path / "jigsaw")
    test_data_specs.image_folder(tmp_path / "pictures")
    for name, seed in (("train", 0), ("test", 1)):
        support.review_table(40, seed)[["id", "text", "toxic"]].to_csv(f"{name}.csv", index=False)
    monkeypatch.setattr(pretrained, "text_model", lambda *_: (tiny_bert, "English"))
    script = "".join(blocks("../README", "sh") + blocks("starting", "sh")).replace(large, tiny_bert)
    for line in re.findall(r"^ *tfpipe (.*)", re.sub(r"\$k|\*", "0", script), re.MULTILINE):
        is_long = line.startswith("train") and "--epochs" not in line
        assert cli.main(shlex.split(line + " --steps 1" * is_long)) == 0, line
    submission = pd.read_csv("submission.csv")
    assert (list(submission), len(submission)) == (["id", "toxic"], 40)
    assert pd.read_csv("scores.csv").shape == (40, 2)
    assert list(pd.read_csv("predictions.csv")) == ["path", "label"]
    exec(*blocks("starting", "python"), names := {})
    assert names["scores"].shape == (40, 2)
    exec(*blocks("../README", "python"), names)
    assert next(iter(names["batches"]))["toxic"].shape == [64]


def test_links_between_pages_resolve():
    for page in [support.ROOT / "README.md", *support.ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w/.]+\.(?:md|png|ipynb))", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
