"""predict, evaluate and export."""

import csv
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf
from sklearn import metrics as reference

import tfpipe
from tfpipe import UserError, cli
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.prediction import scoring
from tfpipe.prediction.passed import Strings

EXACT = {"precision": "float32"}


def read(path):
    return pd.read_csv(path, dtype={"id": str}, keep_default_na=False)


def test_shards_tables_and_frames_give_the_same_rows_in_input_order(trained, reviews, tmp_path):
    arguments = [
        "predict",
        trained,
        reviews / "test.csv",
        "--precision=float32",
        "-o",
        tmp_path / "out.csv",
    ]
    assert cli.main(list(map(str, arguments))) == 0
    written, table = read(tmp_path / "out.csv"), support.review_table(41, 2)
    assert list(written) == ["id", "toxic"]
    assert written.id.tolist() == table.id.tolist()
    assert reference.roc_auc_score(table.toxic, written.toxic) > 0.95
    from_shards = tfpipe.predict(trained, reviews / "shards", strategy="mirrored", **EXACT)
    from_frame = tfpipe.predict(trained, table[::-1], columns="toxic,lang", **EXACT)[::-1]
    assert from_frame.lang.tolist() == table.lang.tolist()
    for found in (from_shards, from_frame):
        np.testing.assert_allclose(found.toxic, written.toxic, atol=1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["out.csv"]


def test_text_in_the_prediction_file_stays_text(trained, tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "-7fa3", "007", 'a"\rb']
    found = tfpipe.predict(trained, pd.DataFrame({"id": ids, "text": ""}), tmp_path / "out.csv")
    assert found.id.tolist() == ids
    with open(tmp_path / "out.csv", newline="") as file:
        assert [row["id"] for row in csv.DictReader(file)] == [
            *(f"'{i}" for i in ids[:3]),
            *ids[3:],
        ]


def test_evaluation_on_two_replicas_equals_scikit_learn(trained, reviews):
    found = tfpipe.evaluate(trained, reviews / "shards", by="lang", strategy="mirrored", **EXACT)
    assert (
        found.keys() - {"by"}
        == json.loads((trained / "metrics.json").read_text())["validation"].keys()
    )
    table = read(reviews / "validation.csv")
    table["p"] = tfpipe.predict(trained, reviews / "shards", split="validation", **EXACT).toxic
    parts = [(found, table), *((found["by"]["lang"][k], rows) for k, rows in table.groupby("lang"))]
    for metrics, rows in parts:
        assert metrics["rows"] == len(rows)
        assert metrics["loss"] == pytest.approx(reference.log_loss(rows.toxic, rows.p), abs=1e-5)
        assert (
            metrics["confusion_matrix"]
            == reference.confusion_matrix(rows.toxic, rows.p > 0.5).tolist()
        )


def test_a_damaged_shard_is_one_message(trained, reviews, tmp_path):
    shard = next(shutil.copytree(reviews / "shards", tmp_path / "shards").glob("validation-*"))
    shard.write_bytes(shard.read_bytes()[::-1])
    with pytest.raises(UserError, match=f"^This file is damaged.*: {shard}$"):
        tfpipe.evaluate(trained, shard.parent)


def test_evaluation_matches_classes_by_name(trained, reviews, tiny_bert, tmp_path):
    features = {
        "text": {"kind": "text", "tokenizer": tiny_bert, "max_length": 20},
        "toxic": {"kind": "label", "classes": [1, 0]},
    }
    support.convert(tmp_path, str(reviews / "validation.csv"), features)
    expected = json.loads((trained / "metrics.json").read_text())["validation"]["loss"]
    assert tfpipe.evaluate(trained, tmp_path / "shards", split="train", **EXACT)[
        "loss"
    ] == pytest.approx(expected)


def test_folds_are_predicted_out_of_fold_and_averaged(reviews, tiny_bert, tmp_path):
    shards, runs = reviews / "shards", [tmp_path / "0", tmp_path / "1"]
    results = [
        tfpipe.train(shards, run, model=tiny_bert, target="lang", fold=k, epochs=1, **EXACT)
        for k, run in enumerate(runs)
    ]
    assert [(r["train"]["examples"] + r["validation"]["rows"]) for r in results] == [203, 203]
    columns = ["lang:en", "lang:it", "lang:tr"]
    alone = [
        tfpipe.predict(run, shards, split="train", **EXACT)[columns].values.copy() for run in runs
    ]
    averaged = tfpipe.predict(runs, reviews / "train.csv", **EXACT)
    assert list(averaged) == ["id", "lang", *columns]
    assert ("lang:" + averaged.lang == averaged[columns].idxmax(axis=1)).all()
    np.testing.assert_allclose(averaged[columns], np.mean(alone, axis=0), atol=1e-5)
    held = [row["row_id"] for row in support.loaded_rows(shards, "validation", fold=1)]
    alone[0][held] = alone[1][held]
    np.testing.assert_allclose(
        tfpipe.predict(runs, shards, out_of_fold=True, **EXACT)[columns], alone[0], atol=1e-5
    )
    with pytest.raises(UserError, match="a run for each"):
        tfpipe.predict(runs[:1], shards, out_of_fold=True)


def test_exports_give_the_probabilities_of_predict(trained, tmp_path):
    pytest.importorskip("tensorflow_text")
    torch = pytest.importorskip("torch")
    import transformers

    texts = [*support.review_table(20, 5).text, "", "Unused BAD cats?! " * 9]
    expected = tfpipe.predict(trained, pd.DataFrame({"text": texts}), **EXACT).toxic
    for name in ("saved-model", "keras", "transformers"):
        tfpipe.export(trained, tmp_path / name, format=name)

    program = (
        "import sys, tensorflow as tf, tensorflow_text;"
        "serve = (model := tf.saved_model.load(sys.argv[1])).signatures['serving_default'];"
        "print(serve(text=tf.constant(sys.argv[2:]))['probabilities'][:, 1].numpy().tolist())"
    )
    np.testing.assert_allclose(
        support.run_python(program, tmp_path / "saved-model", *texts), expected, atol=1e-4
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "transformers")
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    with torch.no_grad():
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "transformers"
        )(**batch).logits
    np.testing.assert_allclose(logits.softmax(1)[:, 1], expected, atol=1e-4)
    model = keras.saving.load_model(tmp_path / "keras" / "model.keras")
    logits = model.predict({key: ids.numpy() for key, ids in batch.items()}, verbose=0)
    np.testing.assert_allclose(tf.nn.softmax(logits)[:, 1], expected, atol=1e-4)
    with pytest.raises(UserError, match="holds other files"):
        tfpipe.export(trained, tmp_path / "keras", format="keras")


def test_an_image_model_trains_predicts_and_exports(tmp_path):
    pictures = []
    for number in range(24):
        pixels = np.array(support.photo(number, 32, 32)) // 4
        pixels[..., number % 2 * 2] += 190
        path = tmp_path / "in" / ["red", "blue"][number % 2] / f"{number:02d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tf.io.encode_png(pixels).numpy())
        pictures.append((path, pixels))
    features = {"image": {"kind": "image", "column": "path", "size": 48}, "folder": "label"}
    support.convert(tmp_path, {"folder": "in"}, features)
    run = tmp_path / "run"
    tfpipe.train(
        tmp_path / "shards",
        run,
        model="timm/resnet18.a1_in1k",
        target="folder",
        batch_size=8,
        augment="flip",
        **EXACT,
    )
    assert tfpipe.evaluate(run, tmp_path / "shards", split="train", **EXACT)["auc"] == 1
    found = tfpipe.predict(run, tmp_path / "in", **EXACT)
    paths, pixels = zip(*sorted(pictures, key=lambda each: each[0]), strict=True)
    assert found.path.tolist() == [str(path.relative_to(tmp_path)) for path in paths]
    tfpipe.export(run, tmp_path / "served", format="saved-model")
    served = tf.saved_model.load(tmp_path / "served")
    np.testing.assert_allclose(served.serve(np.stack(pixels))[:, 1], found.folder, atol=1e-4)


def test_ids_of_files_adopted_in_place_stay_with_their_rows(tmp_path):
    for part in range(2):
        with tf.io.TFRecordWriter(str(tmp_path / f"part-{part}")) as writer:
            for number in range(5 * part, 5 * part + 5):
                example = tf.train.Example()
                example.features.feature["id"].bytes_list.value.append(b"row %d" % number)
                writer.write(example.SerializeToString())
    manifest = tfpipe.adopt(tmp_path / "part-*", tmp_path / "shards")
    assert manifest.splits["train"].shards[0].is_adopted
    ids = Strings(
        Selection.of(Shards.open(tmp_path / "shards"), "train"), "id", str(tmp_path / "ids")
    )
    assert ids[:] == [f"row {number}" for number in range(10)]


@pytest.fixture(scope="module")
def numbers(tmp_path_factory):
    """Runs `plain` and `grouped`, which also reads a label, on `shards` of two numbers."""
    folder = tmp_path_factory.mktemp("numbers")
    a = np.random.default_rng(0).normal(size=200)
    frame = pd.DataFrame({"id": range(200), "a": a, "b": 0, "g": np.arange(200) % 3, "y": a > 0})
    (folder / "test.csv").write_text("id,a,b,g\n1,3,0,0\n,,,\n\n2,oops,0,1\n3,1\n4,-3,0,2\n")
    features = {
        "id": "string",
        "x": {"kind": "array", "columns": ["a", "b"], "missing": 0},
        "g": "label",
        "y": "label",
    }
    spec = {"splits": {"train": frame, "test": "test.csv"}}
    support.convert(folder, None, features, spec=spec, on_error="skip")
    for name, inputs in (("plain", "x"), ("grouped", "x,g")):
        options = {"model": "own_models:dense", "target": "y", "learning_rate": 0.3, **EXACT}
        tfpipe.train(folder / "shards", folder / name, inputs=inputs, **options)
    return folder


def test_skipped_and_empty_rows_keep_their_places(numbers, tmp_path):
    found = tfpipe.predict(numbers / "plain", numbers / "shards", tmp_path / "out.csv")
    assert found.id.fillna("").tolist() == ["1", "", "2", "", "4"]
    np.testing.assert_allclose(found.y, [1, np.nan, np.nan, np.nan, 0], atol=0.1)
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").y, found.y, rtol=1e-6)
    tfpipe.predict(numbers / "plain", numbers / "shards", tmp_path / "out.csv", columns="y")
    assert len(pd.read_csv(tmp_path / "out.csv")) == 5


def test_an_all_empty_row_of_a_table_is_a_row(numbers, trained, tmp_path):
    frame = pd.DataFrame({"a": [3, None, -3], "b": [0, None, 0], "g": [0, None, 1]})
    frame.to_csv(tmp_path / "in.csv", index=False)
    found, expected = (tfpipe.predict(numbers / "plain", x).y for x in (tmp_path / "in.csv", frame))
    assert found.tolist() == expected.tolist()
    # This run cannot do without `g`.
    for given in (tmp_path / "in.csv", frame):
        assert tfpipe.predict(numbers / "grouped", given).y.isna().tolist() == [0, 1, 0]
    (tmp_path / "in.csv").write_bytes(b"text\r\nbad awful\r\n\r\ngood day\r\n\r\n")
    expected = tfpipe.predict(trained, pd.DataFrame({"text": ["bad awful", "", "good day"]}))
    assert tfpipe.predict(trained, tmp_path / "in.csv").equals(expected)


def test_runs_that_read_different_labels_are_averaged(numbers):
    frame = pd.DataFrame({"a": [-1, 0, 1], "b": 0, "g": [0, 1, 2]})
    runs = [numbers / "plain", numbers / "grouped"]
    expected = np.mean([tfpipe.predict(run, frame).y for run in runs], axis=0)
    np.testing.assert_allclose(tfpipe.predict(runs, frame).y, expected, atol=1e-6)


def test_predictions_replace_only_predictions(trained, reviews, tmp_path):
    data, run = (shutil.copytree(each, tmp_path / each.name) for each in (reviews, trained))
    (tmp_path / "link").symlink_to(data)
    os.link(data / "test.csv", tmp_path / "twin.csv")
    before = support.contents(data), support.contents(run)
    for given, output in (
        (tmp_path / "link" / "test.csv", data / "test.csv"),
        (data / "test.csv", tmp_path / "twin.csv"),
        (data / "shards", data / "test.csv"),
        (data / "shards", data / "shards" / "manifest.json"),
        (data / "test.csv", data / "shards" / "train.index"),
        (data / "test.csv", run / "model" / "config.json"),
    ):
        with pytest.raises(UserError, match="Give a new file"):
            tfpipe.predict(run, given, output)
    with pytest.raises(UserError, match="the run's training data"):
        tfpipe.predict(run, data / "test.csv", data / "train.csv", columns="text,toxic")
    assert (support.contents(data), support.contents(run)) == before

    (tmp_path / "latest.csv").symlink_to(run / "predictions.csv")
    for columns in ("toxic", "id,toxic"):
        tfpipe.predict(run, data / "test.csv", tmp_path / "latest.csv", columns=columns)
    assert read(run / "predictions.csv").shape == (41, 2)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        arrived = pool.submit(pipe.read_bytes)
        tfpipe.predict(run, data / "test.csv", pipe)
    assert (pipe.is_fifo(), arrived.result()) == (True, (run / "predictions.csv").read_bytes())


def test_metrics_are_the_same_when_the_logits_are_not_kept(trained, reviews, monkeypatch):
    expected = tfpipe.evaluate(trained, reviews / "shards", by="lang", **EXACT)
    monkeypatch.setattr(scoring, "MOST_OUTPUTS_KEPT", 0)
    assert tfpipe.evaluate(trained, reviews / "shards", by="lang", **EXACT) == expected
