"""`Predictor`, embeddings, weighted runs, views of pictures, and Parquet."""

import gc
import io
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import support
import tensorflow as tf

import tfpipe
from tfpipe import UserError, cli

EXACT = {"precision": "float32"}
TABLE = support.review_table(300, 7)


@pytest.fixture(scope="module")
def predictor(trained, tmp_path_factory):
    """Its run is gone."""
    copy = shutil.copytree(trained, tmp_path_factory.mktemp("copy") / "run")
    loaded = tfpipe.Predictor(copy, **EXACT)
    shutil.rmtree(copy)
    return loaded


def test_every_form_of_input_gives_what_predict_does(trained, predictor):
    table = TABLE.assign(text=["", None, "README.md", "bad " * 99, *TABLE.text[4:]])
    expected = tfpipe.predict(trained, table, **EXACT)
    pd.testing.assert_frame_equal(predictor(table), expected, atol=1e-6)
    renamed = table.rename(columns=str.upper)
    for given in (
        table.text,
        table.text.tolist(),
        iter(table.text),
        table.text.to_numpy(),
        renamed,
        table.to_dict(),
        table.to_records(),
        table.itertuples(),
        [row for _, row in table.iterrows()],
        table.to_dict("list"),
        table.to_dict("records"),
    ):
        np.testing.assert_allclose(predictor(given).toxic, expected.toxic, atol=1e-6)
    for given in (
        table.text[2],
        {"text": table.text[2]},
        table.iloc[2],
        next(table[2:].itertuples()),
    ):
        np.testing.assert_allclose(predictor(given).toxic, expected.toxic[2:3], atol=1e-6)
    for found in (
        predictor(table[9:4:-1]),
        predictor(table.text[9:4:-1]),
        tfpipe.predict(trained, table[9:4:-1], **EXACT),
    ):
        pd.testing.assert_series_equal(found.toxic, expected.toxic[9:4:-1], atol=1e-6)
    assert predictor({"text": None}).toxic[0] == pytest.approx(expected.toxic[1], abs=1e-6)
    assert (list(predictor([])), predictor.embed([]).shape) == (["toxic"], (0, 16))
    with ThreadPoolExecutor(4) as pool:
        found = pd.concat(pool.map(predictor, table.text[4:40]))
    np.testing.assert_allclose(found.toxic, expected.toxic[4:40], atol=1e-6)


def test_wrong_input_is_named(predictor):
    for given, message in (
        (TABLE[["id"]], "no column 'text'"),
        (3, "list of rows"),
        ([("a", "b")], "Row 1: column 'text' .* is a list"),
        ({"text": ["a"], "id": []}, "differ in length"),
    ):
        with pytest.raises(UserError, match=message):
            predictor(given)


@pytest.mark.usefixtures("own_objects")
def test_calls_leave_nothing_behind(predictor):
    def objects_after(texts):
        for text in texts:
            predictor(text)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(TABLE.text[:20])
    assert objects_after(f"{text} new{n}" for n, text in enumerate(TABLE.text[:100])) < before + 90
    assert not len(predictor._ensemble._first._encoders[0].plain_ids._words) > 50


def test_embeddings_are_the_encoders_and_parquet_changes_no_id(
    trained, predictor, tmp_path, capsys
):
    torch = pytest.importorskip("torch")
    import transformers

    table = TABLE[:5].assign(id=["=1+1", "007", "1e5", " a\r\n", "@x y"])
    table.to_csv(tmp_path / "in.csv", index=False)
    for name in ("out.csv", "out.parquet", "out.parquet"):  # It replaces its own file.
        flags = ["--embeddings", "--precision=float32", "-o", tmp_path / name]
        assert cli.main(list(map(str, ["predict", trained, tmp_path / "in.csv", *flags]))) == 0
        assert ("runs them: 2." in capsys.readouterr().err) == (name == "out.csv")
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert list(found) == ["id", "toxic", *(f"embedding:{n}" for n in range(16))]
    assert found.id.tolist() == table.id.tolist()
    tfpipe.export(trained, tmp_path / "hf", format="transformers")
    batch = transformers.AutoTokenizer.from_pretrained(tmp_path / "hf")(
        table.text.tolist(), padding=True, truncation=True, return_tensors="pt"
    )
    with torch.no_grad():
        expected = transformers.AutoModel.from_pretrained(tmp_path / "hf")(
            **batch
        ).last_hidden_state[:, 0]
    np.testing.assert_allclose(found.iloc[:, 2:], expected, atol=1e-5)
    np.testing.assert_allclose(predictor.embed(table), expected, atol=1e-5)
    table.to_parquet(tmp_path / "data.parquet")
    with pytest.raises(UserError, match="holds no earlier predictions"):
        tfpipe.predict(trained, tmp_path / "in.csv", tmp_path / "data.parquet")


def test_runs_are_weighted(trained, predictor, reviews, tmp_path):
    from sklearn.metrics import log_loss

    runs = [trained, support.tiny_run(reviews, tmp_path, "bert", target="toxic")]
    table = pd.read_csv(reviews / "validation.csv", dtype={"id": str})
    expected = (3 * predictor(table).toxic + tfpipe.Predictor(runs[1], **EXACT)(table).toxic) / 4
    both = tfpipe.Predictor(runs, run_weights=[3, 1], **EXACT)
    for found in (both(table), tfpipe.predict(runs, table, run_weights="3, 1", **EXACT)):
        np.testing.assert_allclose(found.toxic, expected, atol=1e-6)
    score = tfpipe.evaluate(runs, reviews / "shards", run_weights=[1.5, 0.5], **EXACT)
    assert score["loss"] == pytest.approx(log_loss(table.toxic, expected), abs=1e-5)
    for weights in ("1", "0,0", "1,-1", "1,nan", "a,b"):
        with pytest.raises(UserError, match="run_weights"):
            tfpipe.Predictor(runs, run_weights=weights)
    with pytest.raises(UserError, match="Give one run"):
        both.embed("a")
    with pytest.raises(UserError, match="no run reads any"):
        tfpipe.Predictor(trained, tta="flip")


def test_columns_gaps_and_several_targets_are_read_as_predict_reads_them(rich, tiny_bert, tmp_path):
    options = {
        "target": "price,lang",
        "inputs": "text,amount,tone",
        "steps": 3,
        "eval_split": "none",
    }
    tfpipe.train(rich / "shards", tmp_path, model=tiny_bert, learning_rate=0.01, **options)
    table, predictor = support.rich_table(30, 3), tfpipe.Predictor(tmp_path, **EXACT)
    expected = tfpipe.predict(tmp_path, table, embeddings=True, **EXACT)
    pd.testing.assert_frame_equal(predictor(table), expected.iloc[:, :-16], atol=1e-6)
    rows = list(table[["text", "amount", "tone"]].itertuples(index=False))
    np.testing.assert_allclose(predictor.embed(rows), expected.iloc[:, -16:], atol=1e-5)
    for one in (tuple(rows[0]), next(table[["tone", "amount", "text"]].itertuples())):
        assert predictor(one).price[0] == pytest.approx(expected.price[0])
    with pytest.raises(UserError, match="Row 2: column 'tone' holds 'odd'"):
        predictor([("a", 1, "calm"), ("a", 1, "odd")])
    with pytest.raises(UserError, match="tuple of 3 values"):
        predictor(["a"])


def flattening(inputs, outputs):
    from keras import layers

    x = layers.Flatten()(layers.Rescaling(1 / 255)(inputs["x"]))
    return layers.Dense(outputs)(layers.Dense(5, "tanh")(x))


def test_pictures_in_any_form_are_averaged_over_their_views(tmp_path):
    photos = [support.photo(n, 6, 6) for n in range(6)]
    for number, photo in enumerate(photos):
        photo.save(tmp_path / f"{number}.png")
    table = pd.DataFrame({"x": [f"{n}.png" for n in range(6)], "y": [0, 1] * 3})
    support.convert(
        tmp_path, table, {"x": {"kind": "image", "size": 6, "keep": True}, "y": "label"}
    )
    tfpipe.train(tmp_path / "shards", run := tmp_path / "run", model=flattening, steps=1, **EXACT)
    plain, pixels = tfpipe.Predictor(run, data_dir=tmp_path, **EXACT), np.stack(photos)
    photos[0].save(content := io.BytesIO(), "BMP")
    expected = plain(table).y
    mixed = [
        content.getvalue(),
        photos[1],
        pixels[2],
        tmp_path / "3.png",
        "4.png",
        photos[5].convert("RGBA"),
    ]
    for given in (mixed, pixels, {"X": photos}, table.x.to_numpy(str), tf.constant(pixels)):
        np.testing.assert_allclose(plain(given).y, expected, atol=1e-6)
    for one in (
        pixels[0],
        {"x": pixels[0]},
        tf.constant(pixels[0]),
        io.BytesIO(mixed[0]),
        bytearray(mixed[0]),
    ):
        assert plain(one).y.tolist() == pytest.approx([expected[0]], abs=1e-6)
    with pytest.raises(UserError, match="uint8"):
        plain(pixels / 255)

    turns = [np.rot90(pixels, n, (1, 2)) for n in range(4)]
    for tta, views in (
        ("flip", [pixels, pixels[:, :, ::-1]]),
        ("rotate", turns),
        ("flip,flip_vertical,rotate", [*turns, *(each[:, ::-1] for each in turns)]),
    ):
        viewing, mean = (
            tfpipe.Predictor(run, tta=tta, **EXACT),
            np.mean([plain(v).y for v in views], 0),
        )
        np.testing.assert_allclose(viewing(pixels).y, mean, atol=1e-6)
    found = tfpipe.predict(run, tmp_path / "shards", tta=tta, embeddings=True, **EXACT)
    np.testing.assert_allclose(found.y, mean, atol=1e-6)
    np.testing.assert_allclose(
        found.iloc[:, 2:], np.mean(list(map(plain.embed, views)), 0), atol=1e-6
    )
    assert found.shape == (6, 2 + 5)
    score = tfpipe.evaluate(run, tmp_path / "shards", split="train", tta=tta, **EXACT)
    assert score["mean_probability"]["1"] == pytest.approx(mean.mean(), abs=1e-6)
