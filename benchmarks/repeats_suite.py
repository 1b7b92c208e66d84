"""The balancing task with more rows and a tiny model, for each cap on a row's repeats.

It validates on the whole dev file, whose eight times as many positives make it less noisy.
"""

import numpy as np
from balancing_suite import labelled, thinned
from harness import TINY, WORK, fresh, heading, row

import tfpipe

ROWS, SEEDS, HALF_EPOCH = 16_384, (20, 21, 22, 23), 256
ARMS = {"natural": {"balance": "none"}} | {f"{n} repeats": {"max_repeats": n} for n in (3, 5, 10)}
FEATURES = {"text": {"kind": "text", "tokenizer": TINY, "max_length": 64}, "y": "label"}


def curve(seed, options):
    splits = {"train": thinned("train", ROWS, seed), "validation": labelled("dev")}
    tfpipe.shard({"splits": splits, "features": FEATURES}, fresh("shards"))
    recipe = {"model": TINY, "target": "y", "seed": seed, "eval_steps": HALF_EPOCH, **options}
    history = tfpipe.train(WORK / "shards", fresh("run"), **recipe)["history"]
    return [each["average_precision"] for each in history]


def run():
    heading("average precision, by epoch", *np.arange(0.5, 3.5, 0.5))
    for arm, options in ARMS.items():
        row(arm, *np.mean([curve(seed, options) for seed in SEEDS], axis=0))
