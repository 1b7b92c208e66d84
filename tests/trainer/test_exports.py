"""ONNX, and the transformers form of each family."""

import json

import numpy as np
import pandas as pd
import pytest
import support
import tokenizers

import tfpipe

onnxruntime = pytest.importorskip("onnxruntime")

EXACT = {"precision": "float32"}
LANGUAGES = ["lang:en", "lang:it", "lang:tr"]


def onnx_session(run, folder):
    tfpipe.export(run, folder, format="onnx")
    return onnxruntime.InferenceSession(folder / "model.onnx")


def tokenized(folder, texts):
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding()
    rows = tokenizer.encode_batch(list(texts))
    keys = {"input_ids": "ids", "attention_mask": "attention_mask"}
    return {key: np.array([getattr(row, name) for row in rows]) for key, name in keys.items()}


@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("bert", "mean"),
        ("deberta-v2", "first"),
        ("modernbert", "mean"),
        ("mpnet", "first"),
        ("electra", "first"),
    ],
)
def test_onnx_and_transformers_give_predicts_numbers(reviews, tmp_path, family, pooling):
    torch = pytest.importorskip("torch")
    from transformers import AutoModelForSequenceClassification as Auto

    run = support.tiny_run(reviews, tmp_path, family, pooling=pooling)
    texts = support.review_table(41, 2).text
    expected = tfpipe.Predictor(run, **EXACT)(texts)[LANGUAGES].to_numpy()
    assert np.ptp(expected, axis=0).min() > 1e-3
    session = onnx_session(run, tmp_path / "onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["probabilities"]) == [
        "en",
        "it",
        "tr",
    ]
    for rows in (slice(None), slice(1), slice(3, 5), [texts.str.len().argmin()]):
        (found,) = session.run(["probabilities"], tokenized(tmp_path / "onnx", texts[rows]))
        np.testing.assert_allclose(found, expected[rows], atol=1e-5)

    tfpipe.export(run, folder := tmp_path / "transformers", format="transformers")
    if has_code := family == "bert":
        with pytest.raises(ValueError, match="trust_remote_code"):
            Auto.from_pretrained(folder, trust_remote_code=False)
    model, report = Auto.from_pretrained(
        folder, trust_remote_code=has_code, output_loading_info=True
    )
    assert not any(report.values())
    batch = {key: torch.tensor(ids) for key, ids in tokenized(folder, texts).items()}
    found = model(**batch, labels=torch.zeros(len(texts), dtype=torch.long))
    np.testing.assert_allclose(found.logits.softmax(1).detach(), expected, atol=1e-5)
    assert found.loss.item() == pytest.approx(-np.log(expected[:, 0]).mean(), abs=1e-5)
    if has_code:  # It can be trained further, and still pools by mean.
        options = {"target": "lang", "steps": 1, "learning_rate": 1e-9, "eval_split": "none"}
        tfpipe.train(reviews / "shards", tmp_path / "again", model=folder, **options)
        again = tfpipe.Predictor(tmp_path / "again", **EXACT)(texts)[LANGUAGES]
        np.testing.assert_allclose(again, expected, atol=1e-5)


def test_onnx_has_each_target_and_column_and_keeps_large_weights_apart(
    rich, tiny_bert, tmp_path, monkeypatch
):
    from tfpipe.exports import onnx_format

    options = {
        "target": "price,rich",
        "inputs": "text,amount,lang",
        "steps": 3,
        "eval_split": "none",
    }
    tfpipe.train(rich / "shards", tmp_path / "run", model=tiny_bert, learning_rate=0.01, **options)
    table = support.rich_table(9, 5)
    expected = tfpipe.predict(tmp_path / "run", table, **EXACT)
    monkeypatch.setattr(onnx_format, "_LARGE_BYTES", 1000)
    monkeypatch.setattr(onnx_format, "_MOST_BYTES_INSIDE", 0)
    session = onnx_session(tmp_path / "run", tmp_path / "onnx")
    assert (tmp_path / "onnx" / "model.onnx.data").stat().st_size
    columns = {
        "amount": table.amount.to_numpy("float32"),
        "lang": pd.Index(["en", "it", "tr"]).get_indexer(table.lang).astype("int32"),
    }
    price, rich = session.run(None, tokenized(tmp_path / "onnx", table.text) | columns)
    np.testing.assert_allclose(price[:, 0], expected.price, rtol=1e-6)
    np.testing.assert_allclose(rich[:, 1], expected.rich, atol=1e-5)


@pytest.mark.parametrize(
    ("model", "fitting"),
    [
        ("timm/efficientnet_b0.ra_in1k", {"size": [40, 36], "crop": 32}),
        ("facebook/dinov2-small", {"crop": [28, 42]}),
    ],
)
def test_onnx_takes_pictures_of_any_size(tmp_path, model, fitting):
    pytest.importorskip("keras_hub")
    for number in range(8):
        support.photo(number).save(tmp_path / f"{number}.png")
    table = pd.DataFrame({"path": [f"{n}.png" for n in range(8)], "y": [0, 1] * 4})
    support.convert(tmp_path, table, {"path": {"kind": "image", **fitting}, "y": "label"})
    tfpipe.train(tmp_path / "shards", tmp_path / "run", model=model, steps=2, batch_size=8, **EXACT)
    session, predictor = (
        onnx_session(tmp_path / "run", tmp_path / "onnx"),
        tfpipe.Predictor(tmp_path / "run", **EXACT),
    )
    for rows, sides in ((3, (40, 36)), (1, (97, 61)), (2, (21, 33))):
        pixels = np.stack([support.photo(n, *sides) for n in range(rows)])
        (found,), expected = session.run(None, {"path": pixels}), predictor(pixels).y
        assert abs(expected - 0.5).max() > 1e-3
        # A resized value that ends in .5 may be rounded either way.
        np.testing.assert_allclose(found[:, 1], expected, atol=1e-5 if rows == 3 else 2e-3)
