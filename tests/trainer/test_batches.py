"""The default batch and learning rate."""

import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
import support

import tfpipe
from tfpipe import backends
from tfpipe.plumbing.accelerators import Accelerator
from tfpipe.recipe import Recipe
from tfpipe.training.batches import with_batches

LENGTHS = np.arange(8, 225, 8)
RATE, TOKEN_BYTES, WEIGHTS = 2.5e-5, 700_000, 200_000_000


def settled(rows, device="TPU", replicas=8, gigabytes=16, token_bytes=TOKEN_BYTES, **options):
    split = SimpleNamespace(rows=rows, lengths=LENGTHS.tolist(), length_counts=rows / LENGTHS)
    spec = SimpleNamespace(folds=SimpleNamespace(count=5))
    network = SimpleNamespace(
        default_learning_rate=RATE,
        bytes_per_token=lambda width: token_bytes,
        model=SimpleNamespace(weights=[SimpleNamespace(shape=(WEIGHTS,))]),
    )
    found = Accelerator(device, device, True, gigabytes * 10**9)
    return with_batches(
        Recipe(model="", target=("y",), **{"epochs": 3} | options),
        network,
        SimpleNamespace(split=split, manifest=SimpleNamespace(spec=spec)),
        SimpleNamespace(device=device, accelerator=found, replicas=replicas, parts=replicas),
    )


def test_much_data_fills_the_cores_and_little_keeps_its_updates():
    large, small = settled(2_000_000), settled(1000)
    assert (large.batch_tokens, large.buckets, large.learning_rate) == (8 * 8192, 7, 4 * RATE)
    assert (small.batch_size, small.buckets, small.learning_rate) == (32, 3, RATE)


def test_what_is_given_or_unknown_and_a_cpu_keep_the_usual_values():
    for recipe, rows in (
        (settled(2_000_000, "CPU", 1, gigabytes=0), 32),
        (settled(2_000_000, token_bytes=None), 128),
        (settled(2_000_000, batch_size=512), 512),
    ):
        assert (recipe.batch_size, recipe.buckets, recipe.learning_rate) == (rows, 8, RATE)
    recipe = settled(2_000_000, learning_rate=1e-6, buckets=2)
    assert (recipe.learning_rate, recipe.buckets) == (1e-6, 2)


@pytest.mark.parametrize("seed", range(40))
def test_a_default_fits_the_memory_and_leaves_updates(seed):
    rng = random.Random(seed)
    rows, replicas = int(10 ** rng.uniform(2, 7.5)), rng.choice([1, 2, 3, 8, 32])
    gigabytes, accumulate = rng.choice([8, 16, 80]), rng.choice([1, 4])
    recipe = settled(rows, "GPU", replicas, gigabytes, accumulate=accumulate)
    tokens = recipe.batch_tokens or recipe.batch_size * LENGTHS[-1]
    assert tokens % replicas == 0
    assert tokens / replicas * TOKEN_BYTES + 12 * WEIGHTS / replicas < gigabytes * 10**9
    widest_rows = tokens / LENGTHS[-1]
    if widest_rows > 32 + replicas:
        assert 3 * rows / accumulate / widest_rows >= 500


def test_a_run_keeps_an_accelerators_defaults_when_it_resumes_on_a_cpu(
    reviews, tiny_bert, tmp_path, monkeypatch
):
    def interrupt(figures):
        if figures["update"] == 2:
            raise KeyboardInterrupt

    options = {"model": tiny_bert, "target": "toxic", "eval_split": "none", "epochs": 400}
    options |= {"checkpoint_steps": 1, "precision": "float32"}
    with monkeypatch.context() as patch:
        patch.setattr(backends, "choose", lambda *_: support.hardware("TPU"))
        with pytest.raises(KeyboardInterrupt):
            tfpipe.train(reviews / "shards", tmp_path / "run", callbacks=[interrupt], **options)
    with pytest.raises(tfpipe.UserError, match="holds a run with"):
        tfpipe.train(reviews / "shards", tmp_path / "run", batch_size=32, **options)
    stop = [lambda figures: figures["update"] == 3]
    found = tfpipe.train(reviews / "shards", tmp_path / "run", callbacks=stop, **options)
    config = json.loads((tmp_path / "run" / "run.json").read_text())["config"]
    assert (config["batch_tokens"], config["batch_size"]) == (2048, None)
    assert config["learning_rate"] > 5e-4
    assert found["train"]["examples"] > 3 * 32
