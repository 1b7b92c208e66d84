"""One balanced epoch beside three, on tasks that the default was not chosen on."""

import numpy as np
from balancing_suite import EPOCHS, EVAL_STEPS, with_error, write_task
from harness import MINILM, TINY, WORK, fresh, goemotions, heading, row

import tfpipe

SEEDS = range(3)


def only_emotion(name):
    table = goemotions(name, "")
    return table.assign(y=table.labels)[~table.labels.str.contains(",")]


TASKS = {
    "admiration": (lambda name: goemotions(name, "0"), TINY, "average_precision"),
    "excitement": (lambda name: goemotions(name, "13"), MINILM, "average_precision"),
    "emotions": (only_emotion, TINY, "macro_f1"),
}


def curves(task, score, epochs):
    """`[seeds, validations]`."""
    recipe = {"epochs": epochs, "eval_steps": EVAL_STEPS}
    runs = (tfpipe.train(WORK / task, fresh("run"), seed=seed, **recipe) for seed in SEEDS)
    return np.array([[at[score] for at in each["history"]] for each in runs])


def run():
    heading("Task", "Score", "One epoch, at its end", "Three: best of a run", "At the end")
    for task, (read, model, score) in TASKS.items():
        write_task(task, read, model)
        one, three = (curves(task, score, epochs) for epochs in (1, EPOCHS))
        row(task, score, *map(with_error, (one[:, -1], three.max(axis=1), three[:, -1])))
