"""Each cap on a row's repeats, in finding GoEmotions' "admiration" thinned to 2% positive.

It validates on the whole dev file, of which 9% is positive.
"""

import numpy as np
import pandas as pd
from harness import TINY, WORK, fresh, goemotions, heading, row

import tfpipe

ADMIRATION, POSITIVE = "0", 0.02
ROWS, SEEDS, HALF_EPOCH = 16_384, (20, 21, 22, 23), 256
ARMS = {"natural": {"balance": "none"}} | {f"{n} repeats": {"max_repeats": n} for n in (3, 5, 10)}
FEATURES = {"text": {"kind": "text", "tokenizer": TINY, "max_length": 64}, "y": "label"}


def thinned(name, rows, seed):
    table = goemotions(name, ADMIRATION)
    counts = {1: round(rows * POSITIVE), 0: round(rows * (1 - POSITIVE))}
    parts = [table[table.y == y].sample(n, random_state=seed) for y, n in counts.items()]
    pd.concat(parts).to_csv(path := WORK / f"thin-{name}.csv", index=False)
    return path


def curve(seed, options):
    splits = {"train": thinned("train", ROWS, seed), "validation": goemotions("dev", ADMIRATION)}
    tfpipe.shard({"splits": splits, "features": FEATURES}, fresh("shards"))
    recipe = {
        "model": TINY,
        "target": "y",
        "seed": seed,
        "eval_steps": HALF_EPOCH,
        "epochs": 3,
        **options,
    }
    history = tfpipe.train(WORK / "shards", fresh("run"), **recipe)["history"]
    return [each["average_precision"] for each in history]


def run():
    heading("average precision, by epoch", *np.arange(0.5, 3.5, 0.5))
    for arm, options in ARMS.items():
        row(arm, *np.mean([curve(seed, options) for seed in SEEDS], axis=0))
