"""The default batch and learning rate of a v5e-8, beside batch 32. Both train on this machine."""

from types import SimpleNamespace

import numpy as np
from harness import DATA, HERE, TINY, WORK, against, command, fresh, heading, row, train

SEEDS = (0, 1, 2)
SCORES = ("macro_f1", "average_precision", "auc")
MOST_LOST = 0.01


def accelerators_default(shards):
    from tfpipe.loader.opening import Shards
    from tfpipe.loader.selection import Selection
    from tfpipe.models.text.network import TextNetwork
    from tfpipe.plumbing.accelerators import Accelerator
    from tfpipe.recipe import Recipe
    from tfpipe.tasks import task_for
    from tfpipe.training.batches import with_batches

    selection = Selection.of(Shards.open(shards), "train")
    network = TextNetwork(TINY, [task_for(selection.manifest.spec.features["labels"]).head()])
    chip = Accelerator("TPU", "TPU v5e", True, 16 * 10**9)
    devices = SimpleNamespace(device="TPU", accelerator=chip, replicas=8, parts=8)
    recipe = Recipe(model=TINY, target=("labels",), epochs=network.default_epochs(0))
    recipe = with_batches(recipe, network, selection, devices)
    names = ("batch_tokens", "buckets", "learning_rate")
    return [f"--{name.replace('_', '-')}={getattr(recipe, name)}" for name in names]


def run():
    spec, shards = HERE.parent / "data_specs" / "goemotions.yaml", WORK / "emotions"
    command("shard", spec, "--data-dir", DATA / "goemotions", "-o", fresh(shards.name))
    settings = (["--batch-size=32"], accelerators_default(shards))
    heading("Options", "seed", "updates", *SCORES)
    scores = np.zeros((len(settings), len(SEEDS), len(SCORES)))
    for seed in SEEDS:
        for number, flags in enumerate(settings):
            found = train(
                shards,
                f"--model={TINY}",
                "--target=labels",
                f"--seed={seed}",
                *flags,
                name="batches",
            )
            scores[number, seed] = [found["validation"][name] for name in SCORES]
            shown = (f"{score:.4f}" for score in scores[number, seed])
            row(" ".join(flags), seed, found["train"]["updates"], *shown)
    gains = (scores[1] - scores[0]).mean(axis=0)
    row("mean gain", "", "", *(against(gain, -MOST_LOST) for gain in gains))
