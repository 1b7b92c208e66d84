"""No score flatters: a run knows its rows through all stages and across conversions."""

import shutil

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
from tfpipe import UserError, cli
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.runs.learnt import Learnt

FEATURES = {"id": "string", "x": {"kind": "array", "columns": ["a", "b"]}, "y": "label"}
PARTS = {"holdout": {"validation": 0.2}, "folds": {"count": 2}}


def table(rows, seed=0):
    a, b = np.random.default_rng(seed).normal(size=(2, rows))
    return pd.DataFrame({"id": range(rows), "a": a, "b": b, "y": a > 0.5})


def train(folder, name, model="own_models:dense", **options):
    return tfpipe.train(
        folder / "shards", folder / name, model=model, target="y", steps=1, **options
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_count_of_learnt_rows_is_exact_through_stages_and_conversions(tmp_path, seed):
    rng = np.random.default_rng(seed)
    pool = [f"A text that is long enough to be one of its kind: {n}" for n in range(400)]
    learnt, known = Learnt.nothing(), set()
    for stage in range(4):
        frame = pd.DataFrame({"text": rng.choice(pool, rng.integers(40, 120))})
        features = {"copy": {"kind": "string", "column": "text"}} | {
            "text": support.CHARACTERS | {"max_length": int(rng.integers(5, 99))}
        }
        spec = {name: part | {"seed": stage} for name, part in PARTS.items()}
        inputs = [support.convert(tmp_path, frame, features, spec=spec).spec.features["text"]]
        split, fold = [("train", None), ("validation", None), ("train", 1)][rng.integers(3)]
        selection = Selection.of(Shards.open(tmp_path / "shards"), split, fold)
        stored = support.stored_rows(tmp_path / "shards", selection.name)
        texts = np.array([row["copy"][0] for row in stored])
        rows = support.row_ids(tfpipe.load(tmp_path / "shards", split, fold=fold, features=[]))

        overlap = learnt.overlap(selection, "it")
        assert overlap.is_learnt.tolist() == [text in known for text in texts]
        found = overlap.is_learnt[rows].sum()
        assert bool(overlap.problem) == (found > min(2, len(rows) / 10))
        learnt, known = learnt.after(selection, fold, inputs), known | set(texts[rows])


def test_a_run_is_not_scored_on_rows_that_another_conversion_held_out(tmp_path, capsys):
    frame, run, shards = table(1000), tmp_path / "run", tmp_path / "shards"
    support.convert(tmp_path, frame, FEATURES, spec=PARTS)
    assert train(tmp_path, "run")["validation"]["learnt_rows"] == 0
    trained = {row["id"][0] for row in support.stored_rows(shards)}

    support.convert(tmp_path, frame[1:], FEATURES, spec=PARTS)
    assert tfpipe.evaluate(run, shards)["learnt_rows"] <= 1

    support.convert(tmp_path, frame, FEATURES, spec={"holdout": {"validation": 0.2, "seed": 1}})
    count = sum(row["id"][0] in trained for row in support.stored_rows(shards, "validation"))
    with pytest.raises(UserError, match=f"has trained on {count} of the 200 rows"):
        tfpipe.evaluate(run, shards)
    with pytest.raises(UserError, match=f"has trained on {count} of the 200 rows"):
        train(tmp_path, "second", run)
    found = tfpipe.evaluate(run, shards, split="validation", by="y")
    assert found["learnt_rows"] == sum(each["learnt_rows"] for each in found["by"]["y"].values())
    assert cli.main(["evaluate", str(run), str(shards), "--split", "validation"]) == 0
    assert f"has trained on {count} of them" in capsys.readouterr().out


def test_every_earlier_stage_counts_even_when_it_is_gone(tmp_path):
    support.convert(tmp_path, table(200), FEATURES, spec=PARTS)
    shards, seconds = tmp_path / "shards", [tmp_path / "second-0", tmp_path / "second-1"]
    for fold in range(2):
        train(tmp_path, "first", fold=fold)
        train(tmp_path, f"second-{fold}", tmp_path / "first", train_split="validation")
        shutil.rmtree(tmp_path / "first")
    with pytest.raises(UserError, match="has trained on the split 'validation'"):
        tfpipe.evaluate(seconds[0], shards)
    with pytest.raises(UserError, match="has trained on fold 1"):
        train(tmp_path, "third", seconds[0], fold=1)
    assert tfpipe.evaluate(seconds[0], shards, fold=0)["learnt_rows"] == 0
    assert len(tfpipe.predict(seconds, shards, out_of_fold=True)) == 160

    leaky = train(tmp_path, "leaky", seconds[0], fold=1, eval_split="validation")
    assert leaky["validation"]["learnt_rows"] == 80
    with pytest.raises(UserError, match="leaky has trained on fold 1"):
        tfpipe.predict([seconds[0], tmp_path / "leaky"], shards, out_of_fold=True)


def test_a_validation_file_with_training_rows_is_refused_but_chance_repeats_are_not(tmp_path):
    frame, fresh = table(500), table(200, 1)
    splits = {"train": frame, "validation": pd.concat([fresh, frame[:20]])}
    support.convert(tmp_path, None, FEATURES, spec={"splits": splits})
    with pytest.raises(UserError, match="20 of the 220 rows"):
        train(tmp_path, "run")
    assert not (tmp_path / "run").exists()
    splits = {"train": frame.round(), "validation": fresh.round()}
    support.convert(tmp_path, None, FEATURES, spec={"splits": splits})
    assert train(tmp_path, "run")["validation"]["learnt_rows"] > 190


def test_a_format_1_run_tells_what_it_can_and_says_what_it_cannot(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(support.FIXTURES / "format-1-own-model", tmp_path / "old"))
    assert tfpipe.evaluate("first", "shards")["learnt_rows"] == 0
    assert tfpipe.evaluate("second", "shards", fold=1)["learnt_rows"] == 24
    with pytest.raises(UserError, match="has trained on the split 'validation'"):
        tfpipe.evaluate("second", "shards")

    tfpipe.shard("spec.yaml", "new")
    with pytest.raises(UserError, match="on which rows is unknown .*format 1"):
        tfpipe.evaluate("first", "new")
    assert cli.main(["evaluate", "first", "new", "--fold", "0"]) == 0
    assert "has trained on is unknown" in capsys.readouterr().out
    shutil.rmtree("first")
    assert tfpipe.evaluate("second", "shards", fold=0)["learnt_rows"] is None


LONG = "A text that is long enough to be one of its kind: {}".format


@pytest.mark.parametrize(
    ("training", "validation", "is_refused"),
    [
        # Oversampled before it was split.
        (
            {"text": [LONG(n // 4) for n in range(400)]},
            {"text": [LONG(n) for n in range(80, 200)]},
            True,
        ),
        (
            {"text": [LONG(n) * (n % 2) for n in range(400)]},
            {"text": [LONG(n) for n in range(360, 500)]},
            True,
        ),
        (
            {"text": [LONG(n * (n % 5 > 0)) for n in range(400)]},
            {"text": [LONG(n * (n % 5 > 0)) for n in range(400, 600)]},
            False,
        ),
        # The text is a category, so the numbers tell the rows apart.
        (
            {"text": [LONG(n % 5) for n in range(400)], "x": range(400)},
            {"text": [LONG(n % 5) for n in range(99)], "x": range(400, 499)},
            False,
        ),
        (
            {"text": ["a", "b"] * 200, "x": range(400)},
            {"text": ["a", "b"] * 50, "x": range(100)},
            True,
        ),
    ],
)
def test_copies_are_told_from_coincidences(tmp_path, training, validation, is_refused):
    splits = {"train": pd.DataFrame(training), "validation": pd.DataFrame(validation)}
    features = {name: support.CHARACTERS if name == "text" else "number" for name in training}
    manifest = support.convert(tmp_path, None, features, spec={"splits": splits})
    learnt, scored = (Selection.of(Shards.open(tmp_path / "shards"), name) for name in splits)
    record = Learnt.nothing().after(learnt, None, list(manifest.spec.features.values()))
    assert bool(record.overlap(scored, "it").problem) == is_refused


def test_repeated_fine_numbers_are_copies_and_the_record_is_checked(tmp_path):
    frame = table(300)
    splits = {"train": pd.concat([frame, frame]), "validation": frame[:50]}
    support.convert(tmp_path, None, FEATURES, spec={"splits": splits})
    with pytest.raises(UserError, match="50 of the 50 rows"):
        train(tmp_path, "run")
    train(tmp_path, "run", eval_split="none")
    (tmp_path / "run" / "learnt.keys").write_bytes(b"")
    with pytest.raises(UserError, match="learnt.keys is damaged"):
        tfpipe.evaluate(tmp_path / "run", tmp_path / "shards")
