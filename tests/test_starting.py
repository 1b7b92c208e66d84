"""From a file to predictions in two commands, without a spec."""

import json

import numpy as np
import pandas as pd
import pytest
import support
import yaml

import tfpipe
from tfpipe import UserError, cli
from tfpipe.spec.inferring import pretrained

ENGLISH = [
    f"This is what I think of the film, and it is number {n} on my list." for n in range(200)
]
ITALIAN = [
    f"Questo film non mi piace per niente, ma ho visto anche il numero {n} ieri sera."
    for n in range(200)
]
RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 200)


def run(*arguments):
    return cli.main(list(map(str, arguments)))


def kinds(spec):
    return {name: feature["kind"] for name, feature in spec["features"].items()}


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        (
            {
                "uid": range(200),
                "body": ENGLISH,
                "rude": Y ^ 1,
                "rationale": ENGLISH,
                "stars": Y * 4,
            },
            {"y": "label", "body": "text", "uid": "string"},
        ),
        (
            {"premise": ENGLISH, "claim": ENGLISH, "title": ENGLISH, "row_id": range(200)},
            {"y": "label", "text": "text", "row_id_": "string"},
        ),
        ({"smiles": [f"C{'=CO' * n}" for n in range(200)]}, {"y": "label", "smiles": "text"}),
        (
            {
                "PassengerId": RNG.permutation(200),
                "name": [f"Smith, Mr. John {n}" for n in range(200)],
                "age": RNG.normal(40, 9, 200),
                "class": RNG.integers(1, 4, 200),
                "port": RNG.choice(["S", "Q", None], 200),
                "outcome": np.array(["died", "lived"])[Y],
                "y_score": RNG.random(200),
            },
            {
                "y": "label",
                "age": "number",
                "class": "number",
                "port": "label",
                "PassengerId": "string",
            },
        ),
        (
            {
                "body mass index": RNG.normal(25, 4, 200),
                "key": RNG.integers(0, 12, 200),
                "pressure": ["<90", *RNG.normal(120, 9, 199)],
                "S.No": RNG.permutation(200),
                "patient_nbr": RNG.integers(0, 60, 200),
                "status": np.array(["Loan fully paid", "Loan charged off"])[Y],
            },
            {"y": "label", "S.No": "string"}
            | dict.fromkeys(("body mass index", "key", "pressure"), "number"),
        ),
        (
            {
                "legs": RNG.integers(0, 9, 200),
                "animal": [f"cat{'a' * n}" for n in range(200)],
                "born": [f"March {n % 28 + 1}, {1900 + n}" for n in range(200)],
                "seen": [f"{n % 28 + 1:02d}.04.{1900 + n % 112}" for n in range(200)],
                "address": [f"10.0.{n % 150}.101" for n in range(200)],
                "price": [f"${n * 997:,}" for n in range(200)],
                "page": [f"https://localhost/{n}" for n in range(200)],
                "pixels": [f"{n} 80 82 72 58 58 60" for n in range(200)],
            },
            {"y": "label", "legs": "number", "page": "string"},
        ),
    ],
)
def test_inputs_are_found_and_are_never_ids_or_other_labels(tiny_bert, columns, expected):
    assert (
        kinds(tfpipe.init(pd.DataFrame({**columns, "y": Y}), target="y", model=tiny_bert))
        == expected
    )


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", "b, c"], {"kind": "label"}),
        (["very good", "very bad", "good", "bad"], {"kind": "label"}),
        (["low", "medium", "high", "medium low", "medium high"], {"kind": "label"}),
        (["a", "b", "c", "a b", "a b c"], {"kind": "multilabel", "separator": " "}),
        (["a", "b", "c", "a|b", "b|c"], {"kind": "multilabel", "separator": "|"}),
        (["1", "2", "3", "1,2", "2,3"], {"kind": "multilabel", "separator": ","}),
        (["['a']", "[]"], {"kind": "multilabel"}),
        ([0, 0.25, 0.8, 1], {"kind": "label", "threshold": 0.5}),
        (np.arange(50) * 1.7, {"kind": "number", "bins": 10}),
        (5000 + 10 * np.arange(40), {"kind": "number", "bins": 10}),
        (np.arange(40), {"kind": "label"}),
        ([f"name {n}" for n in range(200)], "names no classes"),
    ],
)
def test_the_targets_kind_is_found(tiny_bert, cells, expected):
    frame = pd.DataFrame({"text": ENGLISH, "y": np.resize(np.array(cells, object), 200)})
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            tfpipe.init(frame, model=tiny_bert)
    else:
        assert tfpipe.init(frame, model=tiny_bert)["features"]["y"] == expected


def test_the_model_suits_the_language_of_all_rows(data):
    def language(path, **options):
        texts = pd.read_csv(data / path, **options).dropna()
        return pretrained.text_model(texts.get("comment_text", texts.iloc[:, 0]).tolist())[1]

    assert language("jigsaw_2018_sample/train_sample.csv") == "English"
    assert language("stsb/train.csv") == language("goemotions/dev.tsv", sep="\t") == "English"
    assert language("jigsaw_multilingual/validation.csv") == "not all English"


def test_foreign_rows_count_wherever_they_stand(monkeypatch):
    monkeypatch.setattr(pretrained, "max_length", lambda *_: (64, 1))

    def model(texts, test=None):
        frame = pd.DataFrame({"text": texts, "y": np.arange(len(texts)) % 2})
        return tfpipe.init(frame, test)["features"]["text"]["tokenizer"]

    assert "multilingual" not in model(ENGLISH)
    assert "multilingual" in model(ENGLISH * 400 + ITALIAN * 50)
    assert "multilingual" in model(
        ENGLISH, pd.DataFrame({"text": ["这部电影很好看，我很喜欢"] * 9})
    )


def test_a_table_trains_predicts_and_can_be_edited(tmp_path, tiny_bert, capsys):
    table = support.review_table(300, 0)[["id", "text", "toxic", "lang"]]
    table.to_csv(source := tmp_path / "train.csv", index=False, sep=";")
    support.review_table(60, 1)[["id", "text", "toxic"]].to_csv(test := tmp_path / "test.csv")
    options = ["--model", tiny_bert, "--learning-rate", 5e-3]
    command = ["train", source, "--target", "toxic", *options, "-o", first := tmp_path / "run"]
    assert run(*command) == 0
    assert "# Not read: 'lang'." in capsys.readouterr().err
    assert (
        run(
            "predict",
            first,
            test,
            "--columns",
            "id,text,toxic,toxic/true",
            "-o",
            tmp_path / "p.csv",
        )
        == 0
    )
    found = pd.read_csv(tmp_path / "p.csv")
    assert found.text.equals(pd.read_csv(test).text)
    assert np.corrcoef(found.toxic, found["toxic/true"])[0, 1] > 0.8
    assert tfpipe.evaluate(first, test)["rows"] == tfpipe.evaluate(first)["rows"] == 60
    assert run(*command) == 0

    spec, shards = first / "spec.yaml", support.contents(first / "shards")
    spec.write_text(spec.read_text().replace("validation: 0.2", "validation: 0.5"))
    assert run(*command) == 2
    assert f"tfpipe train {spec} -o NEW" in capsys.readouterr().err
    assert support.contents(first / "shards") == shards
    edited = tfpipe.train(spec, tmp_path / "edited", steps=1)
    assert edited["validation"]["rows"] == pytest.approx(150, abs=3)
    assert (
        json.loads((tmp_path / "edited" / "run.json").read_text())["config"]["model"] == tiny_bert
    )
    assert tfpipe.train(
        test, tmp_path / "next", model=first, target="toxic", steps=1, eval_split="none"
    )


def test_a_data_frame_of_numbers_and_categories_trains(tmp_path):
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"year": rng.normal(2000, 1, 600), "town": rng.choice(["a", "b"], 600)})
    frame = frame.assign(gappy=np.where(rng.random(600) < 0.3, np.nan, rng.random(600)))
    frame["label"] = (frame.year > 2000) ^ (frame.town == "a")
    metrics = tfpipe.train(frame, tmp_path / "run", epochs=15, learning_rate=5e-3)
    assert metrics["validation"]["auc"] > 0.97
    new = pd.DataFrame({"year": [2002, 2002, None], "town": ["a", "b", "unseen"], "gappy": 0.5})
    found = tfpipe.predict(tmp_path / "run", new).label
    assert (found[0] < 0.2, found[1] > 0.8, found.notna().all()) == (True, True, True)
    with pytest.raises(UserError, match="inferred for other data"):
        tfpipe.train(frame[1:], tmp_path / "run", epochs=15, learning_rate=5e-3)


def test_ids_that_name_pictures_in_a_folder_are_followed(tmp_path):
    for split, start in (("train", 0), ("test", 50)):
        (tmp_path / f"{split}_images").mkdir()
        for number in range(40):
            support.photo(start + number).save(tmp_path / f"{split}_images" / f"{number}.png")
        frame = pd.DataFrame({"image_id": range(40), "patient_id": np.arange(40) // 2})
        frame.assign(**{"label": Y[:40]} if split == "train" else {}).to_csv(
            tmp_path / f"{split}.csv"
        )
    assert (
        run("init", tmp_path / "train.csv", tmp_path / "test.csv", "-o", tmp_path / "s.yaml") == 0
    )
    spec = yaml.safe_load((tmp_path / "s.yaml").read_text())
    assert kinds(spec) == {"label": "label", "image": "image", "image_id": "string"}
    assert list(spec["splits"]["test"]["derive"].values()) == ["test_images/{image_id}.png"]
    assert spec["holdout"]["group_by"] == "patient_id"

    options = {"model": "own_models:mean_colour", "steps": 1}
    tfpipe.train(tmp_path / "train.csv", tmp_path / "run", **options)
    tfpipe.shard(tmp_path / "s.yaml", tmp_path / "shards")
    expected = tfpipe.predict(tmp_path / "run", tmp_path / "shards")
    assert tfpipe.predict(tmp_path / "run", tmp_path / "test.csv").equals(expected)
    (tmp_path / "test.csv").rename(tmp_path / "sample_submission.csv")
    assert tfpipe.predict(tmp_path / "run", tmp_path / "sample_submission.csv").equals(expected)


def test_a_folder_of_classes_needs_no_option(tmp_path, tiny_bert):
    for number in range(20):
        for root, suffix in (("pictures/train", "tif"), ("pictures/val", "png"), ("texts", "txt")):
            (path := tmp_path / root / "ab"[number % 2] / f"{number}.{suffix}").parent.mkdir(
                parents=True, exist_ok=True
            )
            path.write_text(ENGLISH[number]) if suffix == "txt" else support.photo(number).save(
                path
            )
    spec = tfpipe.init(tmp_path / "pictures")
    assert (list(spec["splits"]), kinds(spec)["image"]) == (["train", "validation"], "image")
    tfpipe.train(tmp_path / "texts", tmp_path / "run", model=tiny_bert, steps=1)
    assert list(tfpipe.predict(tmp_path / "run", tmp_path / "texts")) == ["path", "label"]


def test_all_missing_options_are_named_before_tensorflow_is_imported(tmp_path):
    frame = support.review_table(30, 0)
    support.convert(
        tmp_path, frame, {"text": support.CHARACTERS, "toxic": "label", "lang": "label"}
    )
    frame.to_csv(tmp_path / "a.csv")
    program = (
        "import io, json, sys; from tfpipe import cli; sys.stderr = io.StringIO();"
        "[cli.main(each.split()) for each in sys.argv[1:]];"
        "print(json.dumps([sys.stderr.getvalue().splitlines(), 'tensorflow' in sys.modules]))"
    )
    commands = ("train shards", "train a.csv", "shard a.csv -o s", "inspect a.csv")
    lines, has_imported = support.run_python(program, *commands, cwd=tmp_path)
    assert not has_imported
    assert all(flag in lines[0] for flag in ("-o (", "--target (", "'toxic', 'lang'", "--model ("))
    assert all(flag in lines[1] for flag in ("-o (", "--target ("))
    assert all("tfpipe init" in line for line in lines[2:4])


def test_kept_columns_pass_through_shards_and_train_only_rows_have_no_fold(tmp_path, tiny_bert):
    table = support.review_table(60, 0)
    features = {
        "text": {"kind": "text", "tokenizer": tiny_bert, "keep": True},
        "toxic": {"kind": "label", "keep": True},
        "lang": "label",
    }
    sources = [table[:50], {"frame": table[50:], "train_only": True}]
    spec = {"splits": {"train": sources, "test": table[["text"]]}, "folds": {"count": 2}}
    support.convert(tmp_path, None, features, spec=spec)
    shards, runs = tmp_path / "shards", [tmp_path / "0", tmp_path / "1"]
    for fold, folder in enumerate(runs):
        tfpipe.train(shards, folder, target="toxic", fold=fold, steps=1)
    found = tfpipe.predict(runs, shards, out_of_fold=True, columns="text,lang,toxic/true,toxic")
    assert (
        found.values[:, :3].tolist() == table[["text", "lang", "toxic"]].astype(str).values.tolist()
    )
    assert found.toxic.isna().tolist() == [False] * 50 + [True] * 10
    assert list(tfpipe.predict(runs[0], shards)) == ["text", "toxic"]


def write_pictures(folder, names):
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        support.photo(number, 8, 8).save(folder / name, "PNG")


@pytest.mark.parametrize(
    ("name_of", "expected"),
    [
        (lambda n: f"train/{n or 'lost'}.png", "train/{id}.png"),
        (lambda n: f"train/{n}.JPG", "train/{id}.JPG"),
        (lambda n: f"images_{n // 20}/{n}.png", None),
    ],
)
def test_pictures_are_not_passed_over_for_a_number(tmp_path, name_of, expected):
    write_pictures(tmp_path, map(name_of, range(40)))
    pd.DataFrame({"id": range(40), "age": RNG.random(40), "y": Y[:40]}).to_csv(
        tmp_path / "labels.csv", index=False
    )
    if expected:
        assert list(tfpipe.init(tmp_path)["splits"]["train"]["derive"].values()) == [expected]
    else:
        with pytest.raises(UserError, match="several places: 'images_0/"):
            tfpipe.init(tmp_path / "labels.csv")


def test_folders_of_splits_or_of_no_class_are_not_classes(tmp_path):
    write_pictures(tmp_path, (f"s_{s}/s_{s}/{c}/1.png" for s in ("train", "test") for c in "ab"))
    assert tfpipe.init(tmp_path)["splits"]["train"] == {"folder": "s_train/s_train"}
    write_pictures(tmp_path, ["s_train/s_train/unsup/1.png"])
    with pytest.raises(UserError, match="'unsup' in .* without a class"):
        tfpipe.init(tmp_path)


def test_a_category_or_a_gap_is_read_however_it_is_written(tmp_path):
    (tmp_path / "a.csv").write_text("n,x\n1.0,?\n3+,.\n7,2\n")
    classes = {"kind": "label", "classes": ["1", "3+", "rest"], "other": "rest"}
    support.convert(tmp_path, "a.csv", {"n": classes, "x": {"kind": "number", "missing": -1}})
    rows = support.loaded_rows(tmp_path / "shards")
    assert [(row["n"], row["x"]) for row in rows] == [(0, -1), (1, -1), (2, 2)]
