"""A training: put the parts together, claim the run folder, and loop."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np

from tfpipe import backends
from tfpipe.backends.base import Backend
from tfpipe.backends.feed import Feed
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import open_stream
from tfpipe.plumbing import folders, locking, storage
from tfpipe.plumbing.errors import UserError, plain_disk_errors
from tfpipe.plumbing.importing import Functions, names_function
from tfpipe.plumbing.memory import releasing_memory
from tfpipe.recipe import MAY_CHANGE, SHARDS, Recipe, is_none
from tfpipe.runs import vocabulary
from tfpipe.runs.learnt import describe
from tfpipe.runs.run import CHECKPOINTS, Run
from tfpipe.tasks.base import along_outputs
from tfpipe.training import batches, defaults, optimizer, reporting
from tfpipe.training.assembly import Assembly, learnt_before
from tfpipe.training.loop import Loop, Progress, epoch_ends
from tfpipe.training.objective import Objective
from tfpipe.training.reporting import Callback
from tfpipe.training.step import Step
from tfpipe.training.validation import Validator

_BY_THE_DEVICES = ("epochs", "batch_size", "batch_tokens", "buckets", "learning_rate")
_FLATTERY_ADVICE = (
    "Take those rows out, or start from a run that has not learnt them. "
    "--eval-split none does not validate, and --eval-split validation does so all the same."
)


@releasing_memory
def train(
    shards: str, output: str, recipe: Recipe, functions: Functions, callbacks: Sequence[Callback]
) -> dict[str, Any]:
    backend = backends.choose(recipe.backend, recipe.strategy, recipe.precision, [shards, output])
    opened = Shards.open(shards)
    with plain_disk_errors(output), opened.explaining_failures():
        return _train(prepare(opened, output, recipe, backend, functions), opened, callbacks)


def _train(loop: Loop, shards: Shards, callbacks: Sequence[Callback]) -> dict[str, Any]:
    run, backend = loop.run, loop.backend
    if finished := backend.total(run.is_finished):
        if finished < backend.total(1):
            raise UserError(
                f"Only some workers see that {run.folder} is finished. All must share it."
            )
        print(f"{run.folder} has already finished.", file=sys.stderr)
        return run.metrics()
    unguarded = nullcontext(lambda: None)
    with locking.exclusive(run.folder, "training") if backend.is_chief else unguarded as check:
        if backend.is_chief:
            _begin(loop, shards)
        progress = loop(check, callbacks)
        results = _results(progress, backend)
        if backend.is_chief:
            reporting.draw_curves(run.path("curves.png"), progress.losses, progress.history)
            run.finish(results)
            storage.remove(run.path(CHECKPOINTS))
            print(reporting.describe_kept(run, progress.best), file=sys.stderr)
    backend.total(0)  # A worker that left early would take the chief down with it.
    return results


def _begin(loop: Loop, shards: Shards) -> None:
    run = loop.run
    run.write(loop.learnt)
    vocabulary.copy_tokenizers(shards, run.inputs, run.folder)
    recipe = run.recipe
    batch = (
        f"{recipe.batch_size:,} rows" if recipe.batch_size else f"{recipe.batch_tokens:,} tokens"
    )
    print(f"Training with the {loop.backend}.", file=sys.stderr)
    print(f"Batches hold {batch}; the peak rate is {recipe.learning_rate:.2g}.", file=sys.stderr)
    if not loop.validate:
        print("There is no split to validate on, so the last epoch is kept.", file=sys.stderr)
    print(reporting.describe_mix(loop.feed.plan.mix, run.spec, recipe.target), file=sys.stderr)
    if loop.validate and (problem := loop.validate.overlap.problem):
        print(f"The run {problem}, so its scores there flatter.", file=sys.stderr)


def prepare(
    shards: Shards, output: str, given: Recipe, backend: Backend, functions: Functions
) -> Loop:
    """Checks and builds everything, and writes nothing."""
    if not (existing := Run.find(output)) and shards.folder != storage.join(output, SHARDS):
        folders.check_is_empty(output, "the run")
    left_open = [name for name in _BY_THE_DEVICES if getattr(given, name) is None]
    if existing and existing.left_open in (left_open, None):  # Format 1 did not note them.
        given = given.completed(existing.recipe, left_open)
    selection = Selection.of(shards, given.train_split, given.fold)
    assembly = Assembly(defaults.without_idle_targets(given), selection)
    tasks = assembly.tasks  # A wrong target is named before a model is looked up.
    inputs = assembly.choose_inputs(withheld={*given.target, given.weight or ""})
    recipe = defaults.with_defaults(assembly, inputs, backend)
    assembly = Assembly(recipe, selection)
    learnt = learnt_before(recipe).after(selection, recipe.fold, inputs)
    validation = None
    if recipe.eval_split and not is_none(recipe.eval_split):
        validation = Selection.of(shards, recipe.eval_split, recipe.fold)
        overlap = learnt.overlap(validation, describe(recipe.eval_split, recipe.fold))
        if not (given.eval_split or existing):
            overlap.refuse("The run, counting all its stages,", _FLATTERY_ADVICE)
    heads = assembly.heads  # Their sample is read outside the devices' scope.
    with backend.scope():
        network = assembly.network(functions)
    backend = network.run_on(backend)
    recipe = batches.with_batches(recipe, network, selection, backend)
    run = Run(
        folder=output,
        spec=selection.manifest.spec,
        recipe=recipe,
        model_kind=assembly.kind.kind,
        data=selection.manifest.digest(),
        left_open=left_open,
        units={name: along_outputs(heads, name).tolist() for name in ("scale", "offset")},
        replicas=(existing and recipe.batch_tokens and existing.replicas) or backend.replicas,
    )
    if existing:
        _check_is_same(existing, run)

    own_losses = [None if n == "default" else _per_row(functions.find(n)) for n in recipe.loss]
    objective = Objective(
        tasks,
        heads,
        own_losses or [None] * len(recipe.target),
        selection.mix(defaults.balance_of(recipe)),
        recipe,
    )
    feed = _feed(run, selection, objective, backend, functions)
    ends = epoch_ends(feed, recipe)
    updates, steps = -(-ends[-1] // recipe.accumulate), feed.steps_in(0)
    weight = selection.rows * (assembly.row_weights.mean() if recipe.weight else 1)
    facts = optimizer.schedule(recipe.learning_rate or 0, recipe.warmup, updates)
    facts["weight_per_update"] = np.array(recipe.accumulate * weight / steps, np.float32)
    step = Step(network, objective, recipe, backend)
    return Loop(
        run=run,
        learnt=learnt,
        backend=backend,
        network=network,
        feed=feed,
        stepper=backend.stepper(step, facts | objective.facts(0), feed),
        objective=objective,
        schedule=facts,
        ends=ends,
        validate=Validator(run, network, backend, validation, overlap) if validation else None,
        validates_after=defaults.validates_after(recipe, objective.mix, steps, validation),
    )


def _per_row(loss: Any) -> Any:
    """A Keras `Loss` would give the mean of its rows."""
    return loss.call if hasattr(loss, "reduction") else loss


def _feed(
    run: Run, selection: Selection, objective: Objective, backend: Backend, functions: Functions
) -> Feed:
    recipe = run.recipe
    augment = [functions.find(each) if names_function(each) else each for each in recipe.augment]
    stream = open_stream(
        selection,
        features=[*recipe.inputs, *objective.keys],
        mix=objective.mix,
        buckets=recipe.buckets,
        batch_size=recipe.batch_size,
        batch_tokens=recipe.batch_tokens,
        replicas=run.replicas or backend.replicas,
        randomness=Randomness(recipe.seed, shuffle=True),
        augment=None if is_none(recipe.augment) else augment,
    )
    if any(shape.rows % backend.replicas for shape in stream.plan.shapes):
        raise UserError(
            f"The batches of {run.folder} are fitted to {run.replicas} replica(s), and do not "
            f"divide among {backend.replicas}. Resume on as many as before, or give a new folder."
        )
    return Feed(stream, recipe.inputs, objective.keys, backend.replicas)


def _check_is_same(existing: Run, run: Run) -> None:
    advice = "Give a new folder, or repeat the earlier command."
    if existing.data != run.data:
        raise UserError(f"{run.folder} holds a run on other shards. {advice}")
    earlier, now = existing.recipe.to_dict(), run.recipe.to_dict()
    for name in earlier:
        if name not in MAY_CHANGE and now[name] != earlier[name]:
            raise UserError(
                f"{run.folder} holds a run with `{name}` {earlier[name]!r}, "
                f"not {now[name]!r}. {advice}"
            )


def _results(progress: Progress, backend: Backend) -> dict[str, Any]:
    best = dict(progress.best or {"validation": None})
    train = {
        "examples": progress.examples,
        "seconds": progress.seconds,
        "rows_per_second": progress.examples / progress.seconds,
        "input_wait_share": progress.waited_seconds / progress.seconds,
        "updates": progress.updates,
        "loss": progress.losses[-1][1],
        "best_epoch": best.pop("epoch", None),
        "hardware": str(backend),
    }
    return best | {"train": train, "history": progress.history}
