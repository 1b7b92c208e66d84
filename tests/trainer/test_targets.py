"""Regression, several targets, missing labels, row weights, and columns beside a model."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf
from sklearn import metrics as reference

import tfpipe
from tfpipe import UserError, cli

EXACT = {"precision": "float32"}
QUICK = EXACT | {"model": "own_models:dense", "batch_size": 128, "clip_norm": 0, "weight_decay": 0}
X = {"x": {"kind": "array", "shape": [2]}}


def test_a_number_is_learnt_and_exported_in_its_own_units(rich, tiny_bert, tmp_path, capsys):
    run, options = tmp_path / "run", {"learning_rate": 5e-3, "epochs": 6, "balance": "price"}
    metrics = tfpipe.train(
        rich / "shards", run, model=tiny_bert, target="price", **options, **EXACT
    )
    assert "'from 5200000'" in capsys.readouterr().err
    table = pd.read_csv(rich / "validation.csv")
    found = tfpipe.predict(run, rich / "validation.csv", **EXACT)
    assert list(found) == ["id", "price"]
    assert metrics["validation"]["pearson"] > 0.9
    rmse = reference.root_mean_squared_error(table.price, found.price)
    assert metrics["validation"]["rmse"] == pytest.approx(rmse, rel=1e-4)
    assert tfpipe.evaluate(run, table, **EXACT)["rmse"] == pytest.approx(rmse, rel=1e-4)
    assert len(tfpipe.predict(run, rich / "shards", split="test", **EXACT)) == 41
    tfpipe.train(
        rich / "shards",
        tmp_path / "next",
        model=run,
        target="price",
        steps=1,
        learning_rate=1e-9,
        **EXACT,
    )
    again = tfpipe.predict(tmp_path / "next", table, **EXACT)
    np.testing.assert_allclose(again.price, found.price, rtol=1e-6)

    features = {
        "text": {"kind": "text", "tokenizer": tiny_bert, "max_length": 20},
        "price": "number",
    }
    support.convert(tmp_path, pd.read_csv(rich / "train.csv").eval("price = price / 1e6"), features)
    tfpipe.train(tmp_path / "shards", tmp_path / "millions", model=run, steps=1, **EXACT)
    assert tfpipe.predict(tmp_path / "millions", table, **EXACT).price.between(4, 6).all()

    pytest.importorskip("tensorflow_text")
    transformers = pytest.importorskip("transformers")
    for name in ("saved-model", "transformers"):
        tfpipe.export(run, tmp_path / name, format=name)
    served = tf.saved_model.load(str(tmp_path / "saved-model"))
    np.testing.assert_allclose(served.serve(table.text.tolist())[:, 0], found.price, rtol=1e-6)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "transformers")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path / "transformers"
    )
    batch = tokenizer(table.text.tolist(), padding=True, truncation=True, return_tensors="pt")
    assert model.config.problem_type == "regression"
    np.testing.assert_allclose(model(**batch).logits.detach()[:, 0], found.price, rtol=1e-6)


def test_a_table_of_amounts_needs_no_spec_in_any_units(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.random(600), "kind": rng.choice(["a", "b"], 600)})
    table["cost"] = 3 * table["size"] + (table.kind == "a")
    found = []
    for name, unit in (("small", 1e-6), ("large", 1e9)):
        data = table.assign(cost=table.cost * unit, w=1)
        tfpipe.train(data, tmp_path / name, target="cost", weight="w", epochs=4, **EXACT)
        assert "size_" in tfpipe.init(data, target="cost", weight="size", inputs="size")["features"]
        found.append(tfpipe.predict(tmp_path / name, table[["size", "kind"]], **EXACT).cost / unit)
        assert reference.root_mean_squared_error(table.cost, found[-1]) < 0.2


def test_several_targets_with_gaps_weights_and_columns(rich, tiny_bert, tmp_path):
    options = {"target": "rich,tone,price,marks", "target_weights": "1,1,0.5,1", "weight": "w"}
    options |= {"inputs": "text,amount,lang", "soft_labels": True, "learning_rate": 3e-3, **EXACT}
    run = tmp_path / "run"
    metrics = tfpipe.train(
        rich / "shards", run, model=tiny_bert, epochs=8, monitor="loss", **options
    )
    table, scores = pd.read_csv(rich / "validation.csv"), metrics["validation"]["targets"]
    assert metrics["validation"]["auc"] == scores["rich"]["auc"] > 0.97
    assert min(scores["tone"]["auc"], scores["marks"]["auc"], scores["price"]["pearson"]) > 0.8
    found = tfpipe.predict(run, table, **EXACT)
    assert list(found) == ["id", "rich", "tone", "price", "marks:a", "marks:b"]
    known = table.tone.notna()
    assert scores["tone"]["rows"] == known.sum() < 77
    loss = reference.log_loss(table.tone[known] == "rude", found.tone[known])
    assert scores["tone"]["loss"] == pytest.approx(loss, abs=1e-5)
    again = tfpipe.evaluate(run, table.drop(columns="price"), by="tone", **EXACT)["targets"]
    assert again["rich"]["by"]["tone"]["(none)"]["rows"] == (~known).sum()
    for data in (rich / "shards", table):
        with pytest.raises(UserError, match="A later stage reads what the earlier run did"):
            tfpipe.train(data, tmp_path / "next", model=run, target="rich", inputs="text")
    assert list(again) == ["rich", "tone", "marks"]
    assert again["marks"]["f1"] == pytest.approx(scores["marks"]["f1"])

    with pytest.raises(UserError, match="only if they read nothing else"):
        tfpipe.export(run, tmp_path / "out", format="transformers")
    tfpipe.export(run, tmp_path / "keras", format="keras")
    model = keras.saving.load_model(tmp_path / "keras" / "model.keras")
    batch = next(iter(tfpipe.load(rich / "shards", "validation", batch_size=77)))
    outputs = model({name: batch[name] for name in ("text", "amount", "lang")})
    np.testing.assert_allclose(outputs[:, 4], found.price[batch["row_id"].numpy()], rtol=1e-6)
    pytest.importorskip("tensorflow_text")
    tfpipe.export(run, tmp_path / "served", format="saved-model")
    served = tf.saved_model.load(str(tmp_path / "served"))
    langs = table.lang.map({"en": 0, "it": 1, "tr": 2}).tolist()
    answer = served.serve(table.text.tolist(), table.amount.tolist(), langs)
    np.testing.assert_allclose(answer["rich"][:, 1], found.rich, atol=1e-5)


def trained_weights(folder, table, features, tiny_bert, **options):
    text = {"text": {"kind": "text", "tokenizer": tiny_bert, "max_length": 20}}
    support.convert(folder, table, text | features)
    options = EXACT | {"dropout": 0, "steps": 3, "batch_size": 64, "balance": "none"} | options
    tfpipe.train(folder / "shards", folder / "run", model=tiny_bert, learning_rate=1e-2, **options)
    return tfpipe.predict(folder / "run", support.review_table(9, 5), **EXACT).drop(
        columns="id", errors="ignore"
    )


def test_a_weight_of_2_is_two_copies(tiny_bert, tmp_path):
    table = support.review_table(30, 0).assign(w=[2, 1, 0] * 10)
    features = {"toxic": "label", "score": "number", "w": "number"}
    copies = table.loc[table.index.repeat(table.w)].assign(w=1)
    weighted, copied, plain = (
        trained_weights(tmp_path / name, rows, features, tiny_bert, target="toxic,score", **more)
        for name, rows, more in (("a", table, {"weight": "w"}), ("b", copies, {}), ("c", table, {}))
    )
    np.testing.assert_allclose(weighted, copied, atol=2e-5)
    assert np.abs(weighted - plain).max().min() > 1e-3


def test_a_target_of_weight_0_or_without_values_changes_nothing(tiny_bert, tmp_path):
    table = support.review_table(30, 0).assign(none=None)
    features = {"toxic": "label", "score": "number"}
    features["none"] = {"kind": "label", "classes": ["a", "b"], "missing": True}
    cases = [
        {"target": "toxic"},
        {"target": "toxic,score", "target_weights": "1,0"},
        {"target": "toxic,none,score", "target_weights": "1,1,1e-12"},
        {"target": "toxic,score"},
    ]
    alone, zero, idle, helped = (
        trained_weights(tmp_path / str(n), table, features, tiny_bert, **options).toxic
        for n, options in enumerate(cases)
    )
    assert alone.equals(zero)
    np.testing.assert_allclose(idle, alone, atol=1e-5)
    assert np.abs(helped - alone).max() > 1e-3


@pytest.mark.parametrize("balance", ["y", "z,y", "amount", "marks"])
def test_balancing_one_target_shifts_no_other(tmp_path, balance):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 6000)
    y = rng.random(6000) < 0.05 + 0.15 * x
    table = pd.DataFrame({"x": list(np.eye(2)[x]), "y": y, "z": rng.random(6000) < 0.1 + 0.7 * y})
    table = table.assign(
        amount=y + 0.1 * rng.normal(size=6000), p=0.1 + 0.6 * y, q=0.2 + 0.4 * table.z
    )
    features = X | {"y": "label", "z": "label", "amount": {"kind": "number", "bins": 3}}
    features["marks"] = {"kind": "multilabel", "columns": ["p", "q"], "threshold": 0.5}
    support.convert(tmp_path, table, features)
    options = {"target": "y,z,amount,marks", "soft_labels": True, "balance": balance}
    tfpipe.train(
        tmp_path / "shards", tmp_path / "run", epochs=8, learning_rate=0.05, **QUICK, **options
    )
    found = tfpipe.predict(tmp_path / "run", pd.DataFrame({"x": list(np.eye(2))}), **EXACT)
    expected = table[["y", "z", "amount", "p", "q"]].groupby(x).mean()
    np.testing.assert_allclose(found, expected, atol=0.02)


def test_a_number_stratifies_by_bins(tmp_path):
    values = np.random.default_rng(0).exponential(10, 3000)
    spec = {"holdout": {"validation": 0.2, "stratify": "n"}, "folds": {"count": 2, "stratify": "n"}}
    manifest = support.convert(tmp_path, pd.DataFrame({"n": values}), {"n": "number"}, spec=spec)
    edges = manifest.spec.features["n"].edges
    assert edges == (10, 20, 30, 40, 50)

    def counts(**options):
        rows = np.concatenate(
            [b["n"] for b in tfpipe.load(tmp_path / "shards", batch_size=600, **options)]
        )
        return np.bincount(np.digitize(rows, edges))

    whole = np.bincount(np.digitize(values, edges))
    np.testing.assert_allclose(
        counts(split="validation"), 0.2 * whole, atol=0.04 * whole.max() / 10
    )
    assert counts(balance="n").tolist() == [400] * 6


def test_folds_give_the_cross_validated_score(rich, tmp_path, capsys):
    runs = [tmp_path / str(fold) for fold in range(2)]
    for fold, run in enumerate(runs):
        tfpipe.train(
            rich / "shards",
            run,
            model="tfpipe:table",
            inputs="amount,lang",
            target="rich,price",
            fold=fold,
            epochs=1,
            **EXACT,
        )
    found = tfpipe.predict(runs, rich / "shards", tmp_path / "out.csv", out_of_fold=True, **EXACT)
    assert list(found) == ["id", "fold", "rich", "price", "rich/true", "price/true"]
    table, written = pd.read_csv(rich / "train.csv"), pd.read_csv(tmp_path / "out.csv")
    np.testing.assert_allclose(written["price/true"], table.price, rtol=1e-6)
    assert written["rich/true"].equals(table.rich.rename("rich/true"))
    held = np.concatenate(
        support.row_ids(tfpipe.load(rich / "shards", "validation", fold=1, batch_size=9))
    )
    assert sorted(held[held >= 0]) == np.flatnonzero(written.fold == 1).tolist()

    capsys.readouterr()
    arguments = ["evaluate", *runs, rich / "shards", "--json", "--precision=float32"]
    assert cli.main([*map(str, arguments), "--out-of-fold"]) == 0
    scores = json.loads(capsys.readouterr().out)
    assert scores["rows"] == 203
    assert scores["auc"] == pytest.approx(reference.roc_auc_score(table.rich, found.rich), abs=1e-4)
    mae = reference.mean_absolute_error(table.price, found.price)
    assert scores["targets"]["price"]["mae"] == pytest.approx(mae, rel=1e-4)
    with pytest.raises(UserError, match="give --out-of-fold"):
        tfpipe.evaluate(runs, rich / "shards")
    table = pd.read_csv(rich / "validation.csv")
    loss = reference.log_loss(table.rich, tfpipe.predict(runs, table, **EXACT).rich)
    assert tfpipe.evaluate(runs, table, **EXACT)["loss"] == pytest.approx(loss, abs=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "rich,price", "target_weights": "1"}, "one entry for each"),
        ({"target": "rich,price", "target_weights": "0,1"}, "weight cannot be 0"),
        ({"target": "price", "monitor": "auc"}, "Unknown monitor for 'price'"),
        ({"target": "rich", "weight": "lang"}, "Unknown weight"),
        ({"target": "rich", "balance": "amount"}, "give it `bins: 10`"),
        ({"target": "rich,price", "inputs": "text,price"}, "both the target and an input"),
        ({"target": "marks", "loss": keras.losses.binary_crossentropy}, "a value for each class"),
        ({"target": "price", "soft_labels": True}, "with a `threshold`"),
    ],
)
def test_a_mistake_is_named(rich, tiny_bert, tmp_path, options, message):
    with pytest.raises(UserError, match=message):
        tfpipe.train(rich / "shards", tmp_path / "run", model=tiny_bert, **options)
