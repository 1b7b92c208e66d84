"""What balancing buys: average precision against training time, on a set thinned to 2% positive.

The task is to find GoEmotions' commonest emotion. Each seed draws its own rows.
"""

import numpy as np
import pandas as pd
from harness import (
    DATA,
    MINILM,
    WORK,
    heading,
    peer,
    precision_like,
    row,
    shard,
    train,
    write_spec,
)
from matplotlib.figure import Figure

ADMIRATION, POSITIVE = "0", 0.02
ROWS = {"train": 4096, "dev": 3000}
SEEDS, EPOCHS, EVAL_STEPS = (0, 1, 2), 3, 64
ARMS = {
    "tfpipe, default": [],
    "tfpipe, 10 repeats": ["--max-repeats=10"],
    "tfpipe, natural": ["--balance=none"],
}
TRAINER = "Trainer, natural"


def labelled(name):
    source = DATA / "goemotions" / f"{name}.tsv"
    table = pd.read_csv(source, sep="\t", names=["text", "labels", "id"], dtype=str)
    table["y"] = [int(ADMIRATION in labels.split(",")) for labels in table.labels]
    return table


def thinned(name, rows, seed):
    table = labelled(name)
    counts = {1: round(rows * POSITIVE), 0: round(rows * (1 - POSITIVE))}
    parts = [table[table.y == y].sample(n, random_state=seed) for y, n in counts.items()]
    pd.concat(parts).to_csv(path := WORK / f"thin-{name}.csv", index=False)
    return path


def curves_of(seed):
    """For each arm, `[validations, 2]`: training seconds and average precision."""
    tables = [thinned(name, rows, seed) for name, rows in ROWS.items()]
    features = {"text": {"kind": "text", "tokenizer": MINILM, "max_length": 64}, "y": "label"}
    shard(write_spec(dict(zip(("train", "validation"), tables, strict=True)), features))
    shared = ["--target=y", f"--seed={seed}", f"--epochs={EPOCHS}", f"--eval-steps={EVAL_STEPS}"]
    results = {
        arm: train(WORK / "shards", f"--model={MINILM}", *shared, *options)
        for arm, options in ARMS.items()
    }
    flags = ["--text=text", "--max-length=64", *precision_like(results["tfpipe, default"])]
    results[TRAINER] = peer("train_text", MINILM, *tables, *shared, *flags).result
    return {
        arm: np.array([[at["seconds"], at["average_precision"]] for at in result["history"]])
        for arm, result in results.items()
    }


def draw(curves):
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for number, (arm, seeds) in enumerate(curves.items()):
        for curve in seeds:
            axes.plot(*curve.T, color=f"C{number}", linewidth=0.6, alpha=0.4)
        axes.plot(*seeds.mean(axis=0).T, color=f"C{number}", marker="o", label=arm)
    axes.set(xlabel="training seconds", ylabel="validation average precision", xlim=0)
    axes.set_title("Each seed, and their mean")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(WORK / "balancing.png", dpi=100)
    print(f"\nThe plot is {WORK / 'balancing.png'}")


def run():
    heading("seconds: average precision", "seed", "each validation")
    by_seed = []
    for seed in SEEDS:
        by_seed.append(curves_of(seed))
        for arm, curve in by_seed[-1].items():
            row(arm, seed, ", ".join(f"{at:.0f}: {score:.3f}" for at, score in curve))
    report({arm: np.stack([each[arm] for each in by_seed]) for arm in by_seed[0]})


def report(curves):
    means = {arm: seeds.mean(axis=0) for arm, seeds in curves.items()}
    goal_seconds, goal = means[TRAINER][means[TRAINER][:, 1].argmax()]
    heading("mean of the seeds", "best", "at second", "time to Trainer's best (target: 0.33)")
    for arm, mean in means.items():
        seconds, best = mean[mean[:, 1].argmax()]
        reached = mean[mean[:, 1] >= goal, 0]
        row(arm, best, seconds, reached[0] / goal_seconds if len(reached) else "not reached")
    draw(curves)
