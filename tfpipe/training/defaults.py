"""What a recipe leaves open, settled from the shards and the devices."""

import math
from dataclasses import replace

import numpy as np

from tfpipe.backends.base import Backend
from tfpipe.features.base import Feature
from tfpipe.loader.balance import Balance, Mix
from tfpipe.loader.selection import Selection
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.recipe import Recipe, is_none
from tfpipe.tasks.base import Task
from tfpipe.training.assembly import Assembly
from tfpipe.training.batches import usual_rows

# The figures behind these are in docs/benchmarks.md.
_VALIDATIONS_AN_EPOCH, _FEWEST_UPDATES_BETWEEN = 4, 25
_USES_THAT_OVERFIT = 1.5
# Validation would catch the peak of a longer run, so with it a run is cut less short.
_FEWEST_UPDATES, _FEWEST_VALIDATED_UPDATES = 100, 500


def without_idle_targets(recipe: Recipe) -> Recipe:
    """A target of weight 0 would have a head that predicts nothing."""
    weights = recipe.target_weights or (1.0,) * len(recipe.target)
    losses = recipe.loss * len(weights) if len(recipe.loss) == 1 else recipe.loss
    kept = [number for number, weight in enumerate(weights) if weight]
    return replace(
        recipe,
        target=tuple(recipe.target[number] for number in kept),
        target_weights=tuple(weights[number] for number in kept),
        loss=tuple(losses[number] for number in kept if losses),
    )


def with_defaults(assembly: Assembly, inputs: list[Feature], backend: Backend) -> Recipe:
    recipe, selection, first = assembly.recipe, assembly.selection, assembly.tasks[0]
    if recipe.soft_labels and not any(task.has_scores for task in assembly.tasks):
        raise UserError(
            "`soft_labels` needs a label or multilabel target with a `threshold`. "
            "A multilabel in shards of format 1 must be converted again."
        )
    eval_split = _eval_split(recipe, selection)
    for name in ("patience", "eval_steps"):
        if getattr(recipe, name) and is_none(eval_split):
            raise UserError(f"`{name}` needs a split to validate on. Add `holdout` to the spec.")
    monitor = recipe.monitor or first.default_monitor
    check_choice(f"monitor for {first.name!r}:", monitor, first.monitors)
    has_crop = any(getattr(feature, "crop", None) for feature in inputs)
    recipe = replace(
        recipe,
        inputs=tuple(feature.name for feature in inputs),
        eval_split=eval_split,
        balance=recipe.balance or ((first.name,) if first.is_balanced_by_default else ("none",)),
        augment=recipe.augment or (("crop",) if has_crop else ("none",)),
        monitor=monitor,
        precision=backend.precision,  # type: ignore[arg-type]
    )
    if recipe.steps or recipe.epochs:
        return recipe
    steps = selection.rows / (recipe.batch_size or usual_rows(backend.replicas))
    epochs = max(assembly.kind.default_epochs(steps), *(each.default_epochs for each in inputs))
    uses = _uses_of_rarer_class(selection.mix(balance_of(recipe)), first)
    if uses > _USES_THAT_OVERFIT and (is_none(eval_split) or assembly.kind.learns_in_an_epoch):
        # Rare rows then come no more often than they would unbalanced.
        updates = _FEWEST_UPDATES if is_none(eval_split) else _FEWEST_VALIDATED_UPDATES
        enough = math.ceil(updates * recipe.accumulate / steps)
        epochs = min(epochs, max(round(epochs / uses), enough))
    return replace(recipe, epochs=epochs)


def _uses_of_rarer_class(mix: Mix, task: Task) -> float:
    """Of a label's two. With more, the common ones still gain from further epochs."""
    is_binary = task.is_balanced_by_default and task.width == 2
    if not is_binary or task.name not in mix.features or mix.moving_epochs:
        return 1
    classes = mix.strata[:, mix.features.index(task.name)]
    drawn, natural = (np.bincount(classes, each)[:2] for each in (mix.mean_quotas(0), mix.counts))
    return float((drawn / np.maximum(natural, 1)).max())


def validates_after(
    recipe: Recipe, mix: Mix, steps_per_epoch: int, validation: Selection | None
) -> int | None:
    """A run that repeats rare rows validates within its epochs, for a fifth of its time at most."""
    if not validation or recipe.eval_steps or _most_uses(mix) <= _USES_THAT_OVERFIT:
        return None
    updates = steps_per_epoch // recipe.accumulate
    # Predicting a row costs a third of training on it.
    affordable = 3 * mix.rows // (4 * validation.rows)
    count = min(_VALIDATIONS_AN_EPOCH, affordable, updates // _FEWEST_UPDATES_BETWEEN)
    return -(-updates // count) if count > 1 else None


def _most_uses(mix: Mix) -> float:
    return float((mix.furthest_quotas / mix.counts).max())


def _eval_split(recipe: Recipe, selection: Selection) -> str:
    if recipe.fold is not None and recipe.train_split != "train":
        raise UserError(
            f"Folds divide the split 'train'. Leave `fold` out to train on {recipe.train_split!r}."
        )
    if recipe.eval_split:
        return "none" if is_none(recipe.eval_split) else recipe.eval_split
    source = "validation" if recipe.fold is None else "train"
    split = selection.manifest.splits.get(source)
    if recipe.train_split == "validation" or not split or recipe.target[0] not in split.features:
        return "none"
    return "validation"


def balance_of(recipe: Recipe) -> Balance | None:
    if is_none(recipe.balance):
        if recipe.shares or recipe.temperature or recipe.ramp_epochs or recipe.fade_epochs:
            raise UserError(
                "`shares`, `temperature`, `ramp_epochs` and `fade_epochs` need a `balance` feature."
            )
        return None
    return Balance(
        recipe.balance,
        recipe.shares or None,
        temperature=recipe.temperature,
        max_repeats=recipe.max_repeats,
        ramp_epochs=recipe.ramp_epochs,
        fade_epochs=recipe.fade_epochs,
    )
