"""The GoEmotions recipe, beside the macro-F1 that Demszky et al. (2020) report for BERT-base."""

import numpy as np
import pandas as pd
from harness import DATA, HERE, WORK, against, command, fresh, heading, row
from sklearn.metrics import f1_score

from tfpipe import evaluate, predict
from tfpipe.tasks.class_metrics import Judged, best_thresholds

SPECS, FOLDER = HERE.parent / "data_specs", DATA / "goemotions"
PUBLISHED, FOLDS, REPEATS = 0.46, 10, 20


def cross_validated_f1(truth, scores, seed):
    """Each row is judged by thresholds that were chosen without it, as a test file's would be."""
    folds = np.random.default_rng(seed).permutation(len(truth)) % FOLDS
    chosen = np.zeros_like(truth)
    for held in (folds == fold for fold in range(FOLDS)):
        others = [Judged(scores[~held].astype(float), truth[~held], truth[~held], 0)]
        chosen[held] = scores[held] >= best_thresholds(others.copy, truth.shape[1])
    return f1_score(truth, chosen, average="macro")


def report(run, shards):
    labels = pd.read_csv(FOLDER / "dev.tsv", sep="\t", header=None, dtype=str)[1]
    truth = labels.str.get_dummies(",").astype(bool)
    scores = predict(run, shards)[[f"labels:{name}" for name in truth]].to_numpy()
    held_out = np.mean([cross_validated_f1(truth.to_numpy(), scores, n) for n in range(REPEATS)])
    row("dev, thresholds chosen on it", evaluate(run, shards)["macro_f1"])
    row("dev, thresholds cross-validated", against(held_out, PUBLISHED))
    row("dev, one threshold of 0.3", f1_score(truth, scores >= 0.3, average="macro"))


def run():
    shards, folder = fresh("shards"), fresh("run")
    steps = [
        command("shard", SPECS / "goemotions.yaml", "--data-dir", FOLDER, "-o", shards),
        command("train", shards, "--config", SPECS / "goemotions.train.yaml", "-o", folder),
    ]
    heading("GoEmotions", "macro-F1")
    report(WORK / "run", shards)
    row("minutes (target: under 45)", sum(step.seconds for step in steps) / 60)
