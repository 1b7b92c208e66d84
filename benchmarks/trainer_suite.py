"""`tfpipe train` beside transformers' Trainer on PyTorch."""

import json
import sys

from harness import (
    DATA,
    MINILM,
    MULTILINGUAL,
    WORK,
    against,
    heading,
    peer,
    precision_like,
    row,
    shard,
    text_spec,
    timed,
    train,
)

TRAIN, VALIDATION = (
    DATA / "jigsaw_2018_sample" / f"{name}_sample.csv" for name in ("train", "val")
)
UNBALANCED = ["--target=toxic", "--balance=none", "--batch-size=32"]


def run():
    shard(text_spec(TRAIN, MINILM, validation=VALIDATION))
    ours = train(WORK / "shards", f"--model={MINILM}", "--epochs=2", *UNBALANCED)
    rate = ours["train"]["rows_per_second"]
    own = timed(__file__, WORK / "run", WORK / "shards").result
    precision = precision_like(ours)
    tuned = peer("train_text", MINILM, TRAIN, VALIDATION, *precision).result
    fixed = peer(
        "train_text", MINILM, TRAIN, VALIDATION, "--fixed-padding", "--steps=5", *precision
    ).result
    (scored,) = tuned["history"]
    heading(ours["train"]["hardware"], "tfpipe", "Trainer", "ratio")
    for name, mine, theirs, target in [
        ("training rows/s, group_by_length", rate, tuned["rows_per_second"], 2),
        ("training rows/s, padded to 256", rate, fixed["rows_per_second"], 6),
    ]:
        row(name, mine, theirs, against(mine / theirs, target))
    row("validation AUC, last epoch", ours["history"][-1]["auc"], scored["auc"], "")
    row("waiting for input (target: under 1%)", f"{ours['train']['input_wait_share']:.2%}", "", "")
    row(
        f"share of the matrix peak, {own['peak'] / 1e9:.0f} GFLOP/s",
        f"{rate * own['row_flops'] / own['peak']:.0%}",
        "",
        "",
    )

    shard(text_spec(TRAIN, MULTILINGUAL))
    ours = train(WORK / "shards", f"--model={MULTILINGUAL}", "--steps=16", *UNBALANCED)["train"][
        "rows_per_second"
    ]
    theirs = peer("train_text", MULTILINGUAL, TRAIN, VALIDATION, "--steps=16", *precision).result[
        "rows_per_second"
    ]
    row("training rows/s, multilingual model, 16 steps", ours, theirs, ours / theirs)


def measure_peak(run, shards):
    import time

    from tfpipe import backends

    devices = backends.choose("auto", "auto", "auto", [])
    from tfpipe.loader.opening import Shards
    from tfpipe.runs.run import Run

    # isort: split
    import tensorflow as tf

    network, shards, result = Run.open(run).network(), Shards.open(shards), {"peak": 0}
    square = tf.cast(tf.random.normal([2048, 2048]), devices.precision)
    for _ in range(10):
        started = time.perf_counter()
        tf.matmul(square, square).numpy()
        result["peak"] = max(result["peak"], 2 * 2048**3 / (time.perf_counter() - started))
    # The dense layers' work on real tokens, forward and backward; the last block does next to none.
    a, split = network.model.architecture, shards.manifest.splits["train"]
    weights = (a.depth - 1) * (4 * a.width + 2 * a.inner_width) * a.width
    tokens = sum(n * count for n, count in zip(split.lengths, split.length_counts, strict=True))
    return result | {"row_flops": 6 * weights * tokens / split.rows}


if __name__ == "__main__":
    print(json.dumps(measure_peak(*sys.argv[1:])))
