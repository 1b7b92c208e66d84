"""The whole job in a bucket that fails a tenth of all requests."""

import signal
import subprocess
import sys

import numpy as np
import pandas as pd
import support

import tfpipe
from tfpipe import cli
from tfpipe.converter import conversion
from tfpipe.plumbing import storage

KILLED_AFTER_A_CHECKPOINT = """
import os, signal
from tfpipe import cli, models
from tfpipe.runs import checkpoints

save = checkpoints.save
checkpoints.save = lambda *arguments: (save(*arguments), os.kill(os.getpid(), signal.SIGKILL))
cli.main()
"""


def test_every_command_gives_the_local_result(
    service, far, tiny_bert, tmp_path, monkeypatch, capsys
):
    near = str(tmp_path / "near")
    support.review_table(120, 0).to_csv(tmp_path / "train.csv", index=False)
    features = {"text": {"kind": "text", "tokenizer": tiny_bert}, "toxic": "label"}
    spec = {"splits": {"train": "train.csv"}, "features": features}
    options = f"--model {tiny_bert} --steps 40 --checkpoint-steps 20 --precision float32".split()
    for base in (near, far):
        storage.copy(str(tmp_path / "train.csv"), f"{base}/train.csv")
    monkeypatch.setattr(conversion, "WORKS_LOCALLY_BYTES", 0)
    service("fail?status=503&share=0.1")

    for base in (near, far):
        tfpipe.shard(spec, f"{base}/shards", data_dir=base)
        assert tfpipe.verify(f"{base}/shards") == []
        train = ["train", f"{base}/shards", "-o", f"{base}/run", *options]
        if base == far:
            process = subprocess.run([sys.executable, "-c", KILLED_AFTER_A_CHECKPOINT, *train])
            assert process.returncode == -signal.SIGKILL
        assert cli.main(train) == 0
        assert ("Resuming from update" in capsys.readouterr().err) == (base == far)
        tfpipe.predict(f"{base}/run", f"{base}/shards", f"{base}/scores.csv", precision="float32")
        tfpipe.export(f"{base}/run", f"{base}/model", format="transformers")

    counts = service("stats")
    assert counts["failed"] > 0.05 * counts["requests"]
    service("fail?share=0")
    back = tmp_path / "back"
    for name in storage.files_below(far):
        storage.copy(f"{far}/{name}", str(back / name))
    assert support.contents(back / "shards") == support.contents(f"{near}/shards")
    assert support.contents(back / "model").keys() == support.contents(f"{near}/model").keys()
    np.testing.assert_allclose(support.weights_of(back), support.weights_of(near), atol=1e-6)
    pd.testing.assert_frame_equal(*(pd.read_csv(f"{n}/scores.csv") for n in (back, near)))
    assert not list(back.rglob(".tfpipe-[lw]*"))
