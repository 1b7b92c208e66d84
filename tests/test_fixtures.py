"""Shards and runs that released versions wrote. Never write these folders again; add new ones."""

import keras
import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
import tfpipe.models


@pytest.mark.parametrize("folder", sorted(support.FIXTURES.glob("format-?")), ids=lambda p: p.name)
def test_a_released_format_opens_whole(folder):
    source = pd.read_csv(folder / "source.csv", dtype={"id": str})
    assert tfpipe.verify(folder / "shards") == []
    rows = support.loaded_rows(folder / "shards", features=["id", "text", "toxic"])
    assert [(row["id"].decode(), row["toxic"]) for row in rows] == list(
        zip(source.id, source.toxic, strict=True)
    )
    balanced = next(iter(tfpipe.load(folder / "shards", batch_size=40, balance="toxic")))
    assert balanced["toxic"].numpy().sum() == 20
    for data in (folder / "shards", folder / "source.csv"):
        found = tfpipe.predict(folder / "run", data, precision="float32")
        np.testing.assert_allclose(found.toxic, source.predicted, atol=1e-5)


def test_an_exported_keras_file_predicts_what_it_did():
    folder = support.FIXTURES / "format-1"
    batch = next(iter(tfpipe.load(folder / "shards", batch_size=40)))
    found = keras.ops.softmax(keras.saving.load_model(folder / "model.keras")(batch["text"]))
    expected = pd.read_csv(folder / "source.csv").predicted[batch["row_id"].numpy()]
    np.testing.assert_allclose(found[:, 1], expected, atol=1e-5)
