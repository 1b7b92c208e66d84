import json
import re
import subprocess
import sys

import numpy as np
import pytest
import support
from PIL import Image

from tfpipe import cli, showcase


def run(*arguments):
    return cli.main(list(map(str, arguments)))


def test_help_imports_nothing_heavy():
    program = (
        "import json, sys, contextlib; from tfpipe import cli\n"
        "with contextlib.suppress(SystemExit): cli.main(['--help'])\n"
        "print(json.dumps(sorted({'numpy', 'pyarrow', 'tensorflow'} & set(sys.modules))))"
    )
    assert support.run_python(program) == []


def test_the_scripts_run_without_start_up_noise(reviews, tiny_bert, tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL", raising=False)
    commands = {
        "shard": [reviews / "spec.yaml", "-o", tmp_path / "shards"],
        "train": [
            tmp_path / "shards",
            "--model",
            tiny_bert,
            "--target",
            "toxic",
            "--steps",
            "2",
            "-o",
            tmp_path / "run",
        ],
    }
    shard, train = (
        subprocess.run(
            [sys.executable, support.ROOT / "scripts" / f"{name}.py", *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        for name, arguments in commands.items()
    )
    assert (shard.stdout.splitlines()[0], shard.stderr) == (
        "train: 203 rows in 1 shard, 0.0 MB",
        "",
    )
    assert [line.split()[0] for line in train.stderr.splitlines()] == [
        "Training",
        "Batches",
        "Balanced",
        "'0':",
        "'1':",
        "Epoch",
        str(tmp_path / "run"),
    ]
    assert train.stdout.startswith("77 rows: loss")


@pytest.mark.parametrize(
    ("source", "output", "message"),
    [
        ("absent.csv", "new", "absent.csv: no such file"),
        ("a.csv", ".", "holds other files ('a.csv', 'spec.yaml')"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(tmp_path, capsys, source, output, message):
    (tmp_path / "a.csv").write_text("y\n1\n")
    (tmp_path / "spec.yaml").write_text(f"splits: {{train: {source}}}\nfeatures: {{y: label}}\n")
    assert run("shard", tmp_path / "spec.yaml", "-o", tmp_path / output) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a.csv", "spec.yaml"]


def test_input_of_the_wrong_sort_gets_advice_that_fits(trained, reviews, tmp_path, capsys):
    (other := tmp_path / "other.csv").write_text("id,content\n1,some words\n")
    (pictures := tmp_path / "pictures").mkdir()
    Image.new("RGB", (4, 4)).save(pictures / "one.png")
    for data, advice in [
        (other, f"{other}: there is no column 'text', which the run reads"),
        (pictures, "Give a table with 'text'"),
        (pictures / "one.png", "Give its folder"),
    ]:
        assert run("predict", trained, data, "-o", tmp_path / "out.csv") == 2
        assert advice in capsys.readouterr().err
    assert run("verify", reviews) == 2
    assert f"Did you mean {reviews}/shards?" in capsys.readouterr().err


def test_shards_are_not_replaced_without_a_word(reviews, tmp_path, capsys):
    for size, is_replaced in (("1MB", False), ("1MB", False), ("2MB", True)):
        assert run("shard", reviews / "spec.yaml", "--shard-size", size, "-o", tmp_path) == 0
        assert ("Replaced the earlier shards" in capsys.readouterr().err) == is_replaced


def test_inspect_reports_what_the_source_holds(reviews, tmp_path, capsys):
    assert run("inspect", reviews / "shards", "--json", "--plot", tmp_path / "plot.png") == 0
    train, table = (
        json.loads(capsys.readouterr().out)["splits"]["train"],
        support.review_table(203, 0),
    )
    lengths = table.text.str.count(" ") + 3
    assert train["classes"]["lang"] == table.lang.value_counts().to_dict()
    assert train["truncated_share"] == {"text": (lengths > 20).mean()}
    assert train["length_percentiles"]["50"] == np.percentile(lengths, 50, method="inverted_cdf")
    slots = np.take(train["buckets"], np.searchsorted(train["buckets"], lengths.clip(upper=20)))
    assert train["padding_share"] == pytest.approx(1 - lengths.clip(upper=20).sum() / slots.sum())
    for sample in train["samples"]:
        assert table.text[int(sample["id"])].startswith(sample["text"])
        assert table.lang[int(sample["id"])] == sample["lang"]
    assert Image.open(tmp_path / "plot.png").width == 1200


def test_the_demo_learns_and_keeps_to_its_own_folder(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(showcase, "ROWS", {"pandas": 330, "keras": 270})
    assert run("demo", "-o", tmp_path / "demo") == 0
    accuracy, guess = map(float, re.findall(r"([\d.]+)%", capsys.readouterr().out))
    assert accuracy > guess + 15
    assert len((tmp_path / "demo" / "predictions.csv").read_text().splitlines()) == 1 + 120
    assert run("demo", "-o", tmp_path) == 2
