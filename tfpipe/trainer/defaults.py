"""What a recipe leaves open, settled from the shards and the hardware."""

import dataclasses
from typing import Any

from tfpipe.errors import UserError, listing
from tfpipe.features.base import Feature
from tfpipe.features.label import Label
from tfpipe.features.picture import Picture
from tfpipe.loader.balance import Balance
from tfpipe.loader.selection import Selection
from tfpipe.recipe import TABLE_MODEL, Recipe, is_none
from tfpipe.shards.lengths import AUTO_BUCKETS
from tfpipe.trainer.hardware import Hardware

# An image backbone adapts more slowly than a language model.
_EPOCHS, _PICTURE_EPOCHS = 3, 6
_TABLE_UPDATES, _TABLE_EPOCHS = 2000, 40
_ROWS_PER_REPLICA, _FEWEST_ROWS = 16, 32


def with_defaults(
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
    eval_split = _eval_split(recipe, selection)
    for name in ("patience", "eval_steps"):
        if getattr(recipe, name) and is_none(eval_split):
            raise UserError(f"`{name}` needs a split to validate on. Add `holdout` to the spec.")
    batch_size = recipe.batch_size or hardware.replicas * max(
        _ROWS_PER_REPLICA, -(-_FEWEST_ROWS // hardware.replicas)
    )
    has_pictures = any(isinstance(feature, Picture) for feature in inputs)
    has_crop = any(isinstance(feature, Picture) and feature.crop for feature in inputs)
    epochs = _PICTURE_EPOCHS if has_pictures else _EPOCHS
    if recipe.model == TABLE_MODEL:  # It starts from nothing, and its updates are cheap.
        epochs = min(max(epochs, _TABLE_UPDATES * batch_size // selection.rows), _TABLE_EPOCHS)
    return dataclasses.replace(
        recipe,
        inputs=tuple(feature.name for feature in inputs),
        eval_split=eval_split,
        epochs=None if recipe.steps else recipe.epochs or epochs,
        batch_size=None if recipe.batch_tokens else batch_size,
        buckets=recipe.buckets or AUTO_BUCKETS,
        balance=recipe.balance or ((recipe.target,) if is_label else ("none",)),
        augment=recipe.augment or (("crop",) if has_crop else ("none",)),
        monitor=recipe.monitor or ("auc" if len(target.names) == 2 else "macro_f1"),
        precision=hardware.precision,  # type: ignore[arg-type]
    )


def _eval_split(recipe: Recipe, selection: Selection) -> str:
    if recipe.fold is not None and recipe.train_split != "train":
        raise UserError(
            f"Folds divide the split 'train'. Leave `fold` out to train on {recipe.train_split!r}."
        )
    if recipe.eval_split:
        return "none" if is_none(recipe.eval_split) else recipe.eval_split
    source = "validation" if recipe.fold is None else "train"
    split = selection.manifest.splits.get(source)
    if recipe.train_split == "validation" or not split or recipe.target not in split.features:
        return "none"
    return "validation"


def balance_of(recipe: Recipe, selection: Selection) -> Balance | None:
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
