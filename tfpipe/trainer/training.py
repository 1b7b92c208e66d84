"""`tfpipe train`: settle the recipe, claim the run folder, put the parts together, and loop."""

import dataclasses
import json
import sys
from typing import Any

from tfpipe import storage
from tfpipe.errors import UserError, check_choice, listing
from tfpipe.features.base import Feature
from tfpipe.features.label import Label
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.loader.balance import Balance, make_mix
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.reading import reporting_damage
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import Stream, open_stream
from tfpipe.recipe import MAY_CHANGE, Recipe, is_none, make_recipe
from tfpipe.shards.lengths import AUTO_BUCKETS
from tfpipe.trainer import assembly, files, reporting
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer.evaluation import Validator
from tfpipe.trainer.feed import Feed
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.loop import Loop, Progress, epoch_ends
from tfpipe.trainer.objective import Objective, prior_logits
from tfpipe.trainer.optimizer import AdamW, Schedule
from tfpipe.trainer.run import METRICS, Run
from tfpipe.trainer.step import Stepper

# An image backbone adapts more slowly than a language model.
_EPOCHS, _PICTURE_EPOCHS = 3, 6
_ROWS_PER_REPLICA, _FEWEST_ROWS = 16, 32


@reporting_damage()
def train(
    shards: storage.PathLike,
    output: storage.PathLike,
    *,
    config: storage.PathLike | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Trains a model into the run folder `output`, and returns what `metrics.json` holds.

    `options` are the fields of `tfpipe.recipe.Recipe`, and override the YAML file `config`.
    Called again with the same arguments, it resumes an unfinished run.
    """
    recipe = make_recipe(config, options)
    paths = [storage.absolute(shards), storage.absolute(output)]
    hardware = hardwares.choose(recipe.strategy, recipe.precision, paths)
    loop = prepare(paths[0], paths[1], recipe, hardware)
    run = loop.run
    if run.is_finished:
        print(f"{run.folder} has already finished.", file=sys.stderr)
        return run.metrics()
    if hardware.is_chief:
        run.write()
        for feature in run.inputs:
            if isinstance(feature, Text) and feature.stored_in:
                files.copy_folder(
                    storage.join(paths[0], feature.stored_in), run.path(feature.stored_in)
                )
        print(f"Training with the {hardware}.", file=sys.stderr)
        if not loop.validate:
            print("There is no split to validate on, so the last epoch is kept.", file=sys.stderr)
        print(reporting.describe_mix(loop.feed.plan.mix, run.spec), file=sys.stderr)
    progress = loop()
    results = _results(progress, hardware)
    if hardware.is_chief:
        reporting.draw_curves(run.path("curves.png"), progress.losses, progress.history)
        files.write(run.path(METRICS), storage.to_json(results))
    hardware.total(0)  # A worker that left early would take the chief down with it.
    return results


def prepare(shards: str, output: str, recipe: Recipe, hardware: Hardware) -> Loop:
    """Checks and builds everything, and writes nothing."""
    if not (existing := Run.find(output)):
        files.check_is_empty(output, "the run")
    selection = Selection.open(shards, recipe.train_split, recipe.fold)
    check_choice(
        "target (a label or multilabel feature)", recipe.target, selection.split.class_counts
    )
    kind, inputs = assembly.choose_inputs(recipe, selection)
    recipe = _with_defaults(recipe, selection, inputs, hardware)
    run = Run(
        folder=output,
        spec=selection.manifest.spec,
        config=json.loads(json.dumps(dataclasses.asdict(recipe))),
        model_kind=kind,
        data=selection.manifest.digest(),
    )
    with hardware.strategy.scope():
        network = assembly.build_network(recipe, selection, kind, inputs, run.task)
    network.configure(hardware.precision, hardware.compiles)
    run.config["learning_rate"] = recipe.learning_rate or network.default_learning_rate
    if existing:
        _check_is_same(existing, run)

    counts = selection.split.class_counts[recipe.target]
    balance = _balance(recipe, selection)
    mix = make_mix(run.spec, selection.split, selection.cells, balance)
    objective = Objective(run.target, mix, counts, recipe.label_smoothing, recipe.soft_labels)

    def for_devices(batch: dict[str, Any]) -> dict[str, Any]:
        given = network.prepare({name: batch[name] for name in recipe.inputs})
        return {
            "inputs": given,
            "sample_weight": batch["sample_weight"],
            **objective.prepare(batch),
        }

    stream = _open_stream(recipe, selection, [*recipe.inputs, *objective.keys], balance, hardware)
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
    validate = None
    if recipe.eval_split and not is_none(recipe.eval_split):
        validation = Selection.open(shards, recipe.eval_split, recipe.fold)
        validate = Validator(run, network, hardware, validation)
    return Loop(run, recipe, hardware, network, feed, stepper, schedule, ends, validate)


def _with_defaults(
    recipe: Recipe, selection: Selection, inputs: list[Feature], hardware: Hardware
) -> Recipe:
    target: Any = selection.manifest.spec.features[recipe.target]
    is_label = isinstance(target, Label)
    if is_label and len(target.names) < 2:
        raise UserError(f"The target {target.name!r} has one class only: {listing(target.names)}.")
    if target in inputs:
        raise UserError(f"{target.name!r} cannot be both the target and an input.")
    if recipe.soft_labels and (not is_label or target.threshold is None):
        raise UserError("`soft_labels` needs a target of kind label with a `threshold`.")
    validation = selection.manifest.splits.get("validation")
    validates = recipe.fold is not None or (validation and recipe.target in validation.features)
    eval_split = recipe.eval_split or ("validation" if validates else "none")
    if recipe.patience and is_none(eval_split):
        raise UserError("`patience` needs a split to validate on. Add `holdout` to the spec.")
    batch_size = recipe.batch_size or hardware.replicas * max(
        _ROWS_PER_REPLICA, -(-_FEWEST_ROWS // hardware.replicas)
    )
    has_pictures = any(isinstance(feature, Picture) for feature in inputs)
    epochs = _PICTURE_EPOCHS if has_pictures else _EPOCHS
    return dataclasses.replace(
        recipe,
        inputs=tuple(feature.name for feature in inputs),
        eval_split=eval_split.lower() if is_none(eval_split) else eval_split,
        epochs=None if recipe.steps else recipe.epochs or epochs,
        batch_size=None if recipe.batch_tokens else batch_size,
        buckets=recipe.buckets or AUTO_BUCKETS,
        balance=recipe.balance or ((recipe.target,) if is_label else ("none",)),
        augment=recipe.augment or (("crop",) if has_pictures else ("none",)),
        monitor=recipe.monitor or ("auc" if len(target.names) == 2 else "macro_f1"),
        precision=hardware.precision,  # type: ignore[arg-type]
    )


def _balance(recipe: Recipe, selection: Selection) -> Balance | None:
    if is_none(recipe.balance):
        if recipe.shares or recipe.temperature or recipe.ramp_epochs:
            raise UserError("`shares`, `temperature` and `ramp_epochs` need a `balance` feature.")
        return None
    features = selection.manifest.spec.features
    others = [features.get(name) for name in recipe.balance if name != recipe.target]
    if recipe.target in recipe.balance and any(f and f.kind == "multilabel" for f in others):
        raise UserError("Beside the target, training balances on features of kind label only.")
    return Balance(
        recipe.balance,
        recipe.shares or None,
        temperature=recipe.temperature,
        max_repeats=recipe.max_repeats,
        ramp_epochs=recipe.ramp_epochs,
    )


def _open_stream(
    recipe: Recipe,
    selection: Selection,
    keys: list[str],
    balance: Balance | None,
    hardware: Hardware,
) -> Stream:
    return open_stream(
        selection,
        features=keys,
        balance=balance,
        buckets=recipe.buckets,
        batch_size=recipe.batch_size,
        batch_tokens=recipe.batch_tokens,
        replicas=hardware.replicas,
        randomness=Randomness(recipe.seed, shuffle=True),
        augment=None if is_none(recipe.augment) else recipe.augment,
    )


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
