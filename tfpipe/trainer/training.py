"""`tfpipe train`: settle the recipe, claim the run folder, put the parts together, and loop."""

import dataclasses
import json
import sys
from contextlib import nullcontext
from typing import Any

from tfpipe import locking, storage
from tfpipe.errors import UserError, check_choice, plain_disk_errors
from tfpipe.features.text import Text
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import open_stream
from tfpipe.recipe import MAY_CHANGE, SHARDS, Recipe, is_none
from tfpipe.trainer import assembly, defaults, files, reporting
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer.evaluation import Validator
from tfpipe.trainer.feed import Feed
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.learnt import describe
from tfpipe.trainer.loop import Loop, Progress, epoch_ends
from tfpipe.trainer.objective import Objective, prior_logits
from tfpipe.trainer.optimizer import AdamW, Schedule
from tfpipe.trainer.run import METRICS, Run
from tfpipe.trainer.step import Stepper

_FLATTERY_ADVICE = (
    "Take those rows out, or start from a run that has not learnt them. "
    "--eval-split none does not validate, and --eval-split validation does so all the same."
)


def train(shards: str, output: str, recipe: Recipe) -> dict[str, Any]:
    hardware = hardwares.choose(recipe.strategy, recipe.precision, [shards, output])
    opened = Shards.open(shards)
    with plain_disk_errors(output), opened.explaining_failures():
        return _train(prepare(opened, output, recipe, hardware), opened)


def _train(loop: Loop, shards: Shards) -> dict[str, Any]:
    run, hardware = loop.run, loop.hardware
    if run.is_finished:
        print(f"{run.folder} has already finished.", file=sys.stderr)
        return run.metrics()
    unguarded = nullcontext(lambda: None)
    with locking.exclusive(run.folder, "training") if hardware.is_chief else unguarded as check:
        if hardware.is_chief:
            _begin(loop, shards)
        progress = loop(check)
        results = _results(progress, hardware)
        if hardware.is_chief:
            reporting.draw_curves(run.path("curves.png"), progress.losses, progress.history)
            files.write(run.path(METRICS), storage.to_json(results))
    hardware.total(0)  # A worker that left early would take the chief down with it.
    return results


def _begin(loop: Loop, shards: Shards) -> None:
    run = loop.run
    run.write(loop.learnt)
    for feature in run.inputs:
        if isinstance(feature, Text) and feature.stored_in:
            for file in shards.manifest.files:
                if file.path.startswith(f"{feature.stored_in}/") and ".." not in file.path:
                    files.write(run.path(file.path), shards.read(file.path))
    print(f"Training with the {loop.hardware}.", file=sys.stderr)
    if not loop.validate:
        print("There is no split to validate on, so the last epoch is kept.", file=sys.stderr)
    print(reporting.describe_mix(loop.feed.plan.mix, run.spec, run.target.name), file=sys.stderr)
    if loop.validate and (problem := loop.validate.overlap.problem):
        print(f"The run {problem}, so its scores there flatter.", file=sys.stderr)


def prepare(shards: Shards, output: str, recipe: Recipe, hardware: Hardware) -> Loop:
    """Checks and builds everything, and writes nothing."""
    if not (existing := Run.find(output)) and shards.folder != storage.join(output, SHARDS):
        files.check_is_empty(output, "the run")
    selection = Selection.of(shards, recipe.train_split, recipe.fold)
    check_choice(
        "target (a label or multilabel feature)", recipe.target, selection.split.class_counts
    )
    kind, inputs = assembly.choose_inputs(recipe, selection)
    is_named = bool(recipe.eval_split)
    recipe = defaults.with_defaults(recipe, selection, inputs, hardware)
    learnt = assembly.learnt_before(recipe).after(selection, recipe.fold, inputs)
    validation = None
    if recipe.eval_split and not is_none(recipe.eval_split):
        validation = Selection.of(shards, recipe.eval_split, recipe.fold)
        overlap = learnt.overlap(validation, describe(recipe.eval_split, recipe.fold))
        if not (is_named or existing):
            overlap.refuse("The run, counting all its stages,", _FLATTERY_ADVICE)
    run = Run(
        folder=output,
        spec=selection.manifest.spec,
        config=json.loads(json.dumps(dataclasses.asdict(recipe))),
        model_kind=kind,
        data=selection.manifest.digest(),
        replicas=(existing and recipe.batch_tokens and existing.replicas) or hardware.replicas,
    )
    with hardware.strategy.scope():
        network = assembly.build_network(recipe, selection, kind, inputs, run.task)
    network.configure(hardware.precision, hardware.compiles)
    run.config["learning_rate"] = recipe.learning_rate or network.default_learning_rate
    if existing:
        _check_is_same(existing, run)

    counts = selection.split.class_counts[recipe.target]
    mix = selection.mix(defaults.balance_of(recipe, selection))
    objective = Objective(run.target, mix, counts, recipe.label_smoothing, recipe.soft_labels)

    def for_devices(batch: dict[str, Any]) -> dict[str, Any]:
        given = network.prepare({name: batch[name] for name in recipe.inputs})
        return {
            "inputs": given,
            "sample_weight": batch["sample_weight"],
            **objective.prepare(batch),
        }

    stream = open_stream(
        selection,
        features=[*recipe.inputs, *objective.keys],
        mix=mix,
        buckets=recipe.buckets,
        batch_size=recipe.batch_size,
        batch_tokens=recipe.batch_tokens,
        replicas=run.replicas or hardware.replicas,
        randomness=Randomness(recipe.seed, shuffle=True),
        augment=None if is_none(recipe.augment) else recipe.augment,
    )
    if any(shape.rows % hardware.replicas for shape in stream.plan.shapes):
        raise UserError(
            f"The batches of {output} are fitted to {run.replicas} replica(s), and do not divide "
            f"among {hardware.replicas}. Resume on as many as before, or give a new folder."
        )
    feed = Feed(stream, hardware, for_devices)
    ends = epoch_ends(feed, recipe)
    schedule = Schedule(
        peak_rate=run.config["learning_rate"],
        warmup=recipe.warmup,
        updates=-(-ends[-1] // recipe.accumulate),
    )
    with hardware.strategy.scope():
        if network.new_head:
            bias = next(weight for weight in network.new_head if len(weight.shape) == 1)
            bias.assign(prior_logits(run.target, counts, selection.split.rows))
        optimizer = AdamW(
            network.model.trainable_weights,
            network.new_head,
            schedule,
            recipe.weight_decay,
            recipe.clip_norm,
            scales_loss=hardware.precision == "float16",
        )
        rows = recipe.accumulate * selection.rows / feed.steps_in(0)
        accumulates = recipe.accumulate > 1
        stepper = Stepper(network, objective, optimizer, hardware, rows, accumulates, recipe.seed)
    validate = Validator(run, network, hardware, validation, overlap) if validation else None
    return Loop(run, learnt, recipe, hardware, network, feed, stepper, schedule, ends, validate)


def _check_is_same(existing: Run, run: Run) -> None:
    advice = "Give a new folder, or repeat the earlier command."
    if existing.data != run.data:
        raise UserError(f"{run.folder} holds a run on other shards. {advice}")
    for name, value in existing.config.items():
        if name not in MAY_CHANGE and run.config.get(name) != value:
            raise UserError(
                f"{run.folder} holds a run with `{name}` {value!r}, "
                f"not {run.config.get(name)!r}. {advice}"
            )


def _results(progress: Progress, hardware: Hardware) -> dict[str, Any]:
    best = dict(progress.best or {"validation": None})
    train = {
        "examples": progress.examples,
        "seconds": progress.seconds,
        "rows_per_second": progress.examples / progress.seconds,
        "input_wait_share": progress.waited_seconds / progress.seconds,
        "updates": progress.updates,
        "loss": progress.losses[-1][1],
        "best_epoch": best.pop("epoch", None),
        "hardware": str(hardware),
    }
    return best | {"train": train, "history": progress.history}
