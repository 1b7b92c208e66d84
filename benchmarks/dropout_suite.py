"""The CPU's pooled dropout masks beside independent ones, and beside none."""

import json
import sys

import numpy as np
from harness import DATA, TINY, WORK, fresh, heading, row, shard, timed, write_spec

SEEDS, EPOCHS = 6, 4
MASKS = ("pooled", "independent", "none")


def run():
    splits = {"train": DATA / "stsb" / "train.csv", "validation": DATA / "stsb" / "dev.csv"}
    pair = {"kind": "text", "columns": ["sentence1", "sentence2"], "tokenizer": TINY}
    shard(write_spec(splits, {"pair": pair, "score": "number"}))
    heading(
        "Masks", "Pearson", "Its standard error", "Training loss", "Its standard error", "Rows/s"
    )
    for masks in MASKS:
        found = np.array(timed(__file__, masks).result)
        mean, error = found.mean(0), found.std(0, ddof=1) / np.sqrt(SEEDS)
        row(
            masks, f"{mean[0]:.4f}", f"{error[0]:.4f}", f"{mean[1]:.4f}", f"{error[1]:.4f}", mean[2]
        )


def train_with(masks):
    import tfpipe
    from tfpipe.backends.kernels import Kernels
    from tfpipe.backends.tensorflow.kernels import UncompiledKernels

    if masks == "independent":
        UncompiledKernels.dropout = Kernels.dropout
    options = {"epochs": EPOCHS, **({"dropout": 0} if masks == "none" else {})}
    runs = (tfpipe.train(WORK / "shards", fresh("run"), seed=n, **options) for n in range(SEEDS))
    return [
        (each["history"][-1]["pearson"], each["train"]["loss"], each["train"]["rows_per_second"])
        for each in runs
    ]


if __name__ == "__main__":
    print(json.dumps(train_with(sys.argv[1])))
