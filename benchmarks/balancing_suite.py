"""What balancing buys: average precision against training time, beside transformers' Trainer.

The tasks are to find two emotions that about 2% of GoEmotions' comments show. Two trainings run
at a time, each on a core of its own.
"""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
from harness import TINY, WORK, command, fresh, goemotions, heading, peer, row, timed, write_spec

TASKS = {"disgust": "11", "surprise": "26"}
ROWS, EPOCHS, EVAL_STEPS = 16_384, 3, 256
SEEDS, SEEDS_OF_SHORT_RUNS = range(5), range(10)
LONG_ARMS = {"natural": {"balance": "none"}, "balanced": {}, "fading": {"fade_epochs": 1}}
ARMS = {"default": {}, "natural, one epoch": {"balance": "none", "epochs": 1}} | {
    f"{arm} at {rate}": options | {"epochs": EPOCHS, "learning_rate": rate}
    for rate in (5e-4, 1.5e-4)
    for arm, options in LONG_ARMS.items()
}
TRAINER, TRAINER_RATES = "Trainer", (1e-4, 3e-4, 1e-3)
# At every tenth update, so that the average reaches back a third of an epoch.
AVERAGE_DECAY = 0.94


def write_task(task, read, model=TINY):
    """`read` gives the table of a GoEmotions file, by its name."""
    splits = {}
    for split, name in (("train", "train"), ("validation", "dev")):
        table = read(name)
        splits[split] = WORK / f"{task}-{split}.csv"
        table.sample(min(ROWS, len(table)), random_state=0).to_csv(splits[split], index=False)
    features = {"text": {"kind": "text", "tokenizer": model, "max_length": 64}, "y": "label"}
    command("shard", write_spec(splits, features), "-o", fresh(task))
    return list(splits.values())


def curves_of(core, task, tables):
    """For each arm, `[seeds, validations, 2]`: training seconds and average precision."""
    os.sched_setaffinity(0, {core})  # Of this thread, and so of the processes that it starts.

    def trainer(rate, seed):
        flags = ["--text=text", "--target=y", "--max-length=64", f"--epochs={EPOCHS}"]
        flags += [f"--eval-steps={EVAL_STEPS}", f"--learning-rate={rate}", f"--seed={seed}"]
        history = peer("train_text", TINY, *tables, *flags).result["history"]
        return [[at["seconds"], at["average_precision"]] for at in history]

    curves = timed(__file__, task).result
    searched = {rate: trainer(rate, SEEDS[0]) for rate in TRAINER_RATES}
    bests = {rate: max(score for _, score in curve) for rate, curve in searched.items()}
    rate = max(bests, key=bests.get)
    print(f"{task}: Trainer's best score by rate is {bests}.")
    curves[TRAINER] = [searched[rate], *(trainer(rate, seed) for seed in SEEDS[1:])]
    return {arm: np.array(seeds) for arm, seeds in curves.items()}


def train_all_arms(task):
    """Each run also scores a moving average of its weights, which is kept outside the clock."""
    import tfpipe
    from tfpipe.plumbing import runtime

    runtime.start_keras()
    from tfpipe.training.loop import Loop

    log_totals, validate, sums, averaged = Loop._log_totals, Loop._note_validation, [], []

    def logging(loop, epoch):
        log_totals(loop, epoch)
        now = [1.0, *loop.network.model.get_weights()]
        sums[:] = [AVERAGE_DECAY * a + b for a, b in zip(sums, now, strict=True)] if sums else now

    def validating(loop, score, *arguments):
        validate(loop, score, *arguments)
        model = loop.network.model
        own = model.get_weights()
        model.set_weights([each / sums[0] for each in sums[1:]])
        averaged.append(score()["validation"]["average_precision"])
        model.set_weights(own)

    Loop._log_totals, Loop._note_validation, curves = logging, validating, {}
    for arm, options in ARMS.items():
        for seed in SEEDS if options.get("epochs") == EPOCHS else SEEDS_OF_SHORT_RUNS:
            sums.clear()
            averaged.clear()
            recipe = {"seed": seed, "eval_steps": EVAL_STEPS, **options}
            history = tfpipe.train(WORK / task, fresh(f"{task}-run"), **recipe)["history"]
            seconds, scores = (
                [at[key] for at in history] for key in ("seconds", "average_precision")
            )
            for name, own in ((arm, scores), (f"{arm}, averaged", averaged)):
                curves.setdefault(name, []).append(list(zip(seconds, own, strict=True)))
    return curves


def with_error(values):
    return f"{values.mean():.3f} ± {values.std(ddof=1) / len(values) ** 0.5:.3f}"


def report(task, curves):
    means = {arm: seeds.mean(axis=0) for arm, seeds in curves.items()}
    goal_seconds, goal = means[TRAINER][means[TRAINER][:, 1].argmax()]
    heading(
        task, "Best of a run", "At its end", "Time to Trainer's best (target: 0.33)", "Mean curve"
    )
    for arm, seeds in curves.items():
        reached = means[arm][means[arm][:, 1] >= goal, 0]
        share = reached[0] / goal_seconds if len(reached) else "not reached"
        points = ", ".join(f"{at:.0f} s: {score:.3f}" for at, score in means[arm])
        row(arm, with_error(seeds[:, :, 1].max(axis=1)), with_error(seeds[:, -1, 1]), share, points)


def run():
    cores = sorted(os.sched_getaffinity(0))
    tables = [write_task(task, partial(goemotions, label=n)) for task, n in TASKS.items()]
    with ThreadPoolExecutor(len(TASKS)) as pool:
        found = list(pool.map(curves_of, cores, TASKS, tables))
    for task, curves in zip(TASKS, found, strict=True):
        report(task, curves)


if __name__ == "__main__":
    print(json.dumps(train_all_arms(sys.argv[1])))
