"""Runs the manual's `sh` and `python` blocks, in order, in one folder."""

import re
import shlex

import pandas as pd
import support
import tensorflow as tf

from tfpipe import cli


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
    for line in "".join(blocks("spec", "sh") + blocks("training", "sh")).splitlines():
        assert cli.main(shlex.split(line)[1:]) == 0, line
    assert pd.read_csv("submission.csv").shape == (9, 2)

    names = {}
    for code in blocks("loader", "python"):
        exec(code, names)
    assert names["optimizer"].iterations == 2
    assert {tuple(batch["ids"].shape) for batch in names["batches"]} <= {(16, 8), (16, 32)}
    exec(*blocks("format", "python"), names)
    assert names["batch"]["toxic"].shape == tf.TensorShape([8])


def test_links_between_pages_resolve():
    for page in [support.ROOT / "README.md", *support.ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\(([\w/.]+\.md)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
