"""From a recipe's `model`, `target` and `inputs` to a network that fits the shards."""

import functools
import posixpath
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from tfpipe.features.base import Feature
from tfpipe.loader.loading import load
from tfpipe.loader.selection import Selection
from tfpipe.models import registry
from tfpipe.models.network import Network, Request
from tfpipe.plumbing import folders, storage
from tfpipe.plumbing.errors import UserError, check_choice, listing
from tfpipe.plumbing.importing import Functions, names_function
from tfpipe.recipe import SAME_INPUTS, TABLE_MODEL, Recipe
from tfpipe.runs import vocabulary
from tfpipe.runs.learnt import Learnt
from tfpipe.runs.run import MODEL, Run
from tfpipe.shards import index
from tfpipe.tasks import TASKS, task_for
from tfpipe.tasks.base import Evidence, Head, Rows, Task

_ROWS_SAMPLED = 20_000


def earlier_run(recipe: Recipe) -> Run | None:
    found = Run.find(recipe.model)
    return found and found.if_finished()


def learnt_before(recipe: Recipe) -> Learnt:
    """By the run that the recipe starts from, be it named by its folder or by its model's."""
    folder, name = posixpath.split(storage.absolute(recipe.model))
    earlier = Run.find(folder if name == MODEL else recipe.model) or earlier_run(recipe)
    return earlier.learnt() if earlier else Learnt.nothing()


@dataclass(frozen=True)
class Assembly:
    recipe: Recipe
    selection: Selection

    @functools.cached_property
    def _features(self) -> dict[str, Feature]:
        return {n: self.selection.manifest.spec.features[n] for n in self.selection.split.features}

    @functools.cached_property
    def _earlier(self) -> Run | None:
        return earlier_run(self.recipe)

    @functools.cached_property
    def tasks(self) -> list[Task]:
        kinds = {kind for task in TASKS for kind in task.kinds}
        learnable = [name for name, each in self._features.items() if each.kind in kinds]
        for name in self.recipe.target:
            check_choice("target (a label, multilabel, number or array feature)", name, learnable)
        tasks = [task_for(self._features[name]) for name in self.recipe.target]
        for task in tasks:
            task.check()
        if weight := self.recipe.weight:
            numbers = [n for n, each in self._features.items() if each.kind == "number"]
            check_choice("weight (a number feature)", weight, numbers)
        return tasks

    @functools.cached_property
    def kind(self) -> type[Network]:
        earlier = self._earlier
        return (
            registry.kind_named(earlier.model_kind)
            if earlier
            else registry.kind_for(self.recipe.model)
        )

    def choose_inputs(self, withheld: set[str]) -> list[Feature]:
        """`withheld` are the features that would give a target away."""
        features, named = self._features, self.recipe.inputs
        if self._earlier:
            self._earlier.check_inputs(self.selection)
            if named and {*named} != {*self._earlier.recipe.inputs}:
                raise UserError(SAME_INPUTS.format(listing(self._earlier.recipe.inputs)))
            named = self._earlier.recipe.inputs
        for name in named:
            check_choice("input feature", name, [n for n in features if features[n].role != "name"])
            if name in withheld - {self.recipe.weight}:
                raise UserError(f"{name!r} cannot be both the target and an input.")
        if self._earlier:
            return [features[name] for name in named]
        given = [features[name] for name in named or features if named or name not in withheld]
        return registry.choose_inputs(self.kind, self.recipe.model, given, bool(named))

    def _load(self, keys: list[str], batch_size: int | None) -> Any:
        folder, recipe = self.selection.shards.folder, self.recipe
        rows = load(
            folder,
            recipe.train_split,
            fold=recipe.fold,
            features=keys,
            epochs=1,
            batch_size=batch_size,
        )
        self.selection.shards.check_unchanged()
        return rows

    @functools.cached_property
    def _sample(self) -> Rows:
        """Of targets, weights and columns. Whole records are read, so at most a window."""
        split, recipe = self.selection.split, self.recipe
        names = [*recipe.target, *filter(None, [recipe.weight])]
        keys = [key for name in names for key in self._features[name].default_outputs()]
        keys += [name for name in recipe.inputs if self._features[name].is_column]
        fitting = split.rows_in(index.WINDOW_BYTES)
        most = _ROWS_SAMPLED * 1000 // sum(task.width for task in self.tasks)
        batches = self._load(keys, min(_ROWS_SAMPLED, self.selection.rows, fitting, most or 1))
        return next(batches.as_numpy_iterator())

    @functools.cached_property
    def row_weights(self) -> np.ndarray:
        """Of the sample."""
        if not (name := self.recipe.weight):
            return self._sample["sample_weight"]
        weights = self._sample[name].astype(np.float64)
        if not (np.isfinite(weights).all() and weights.min() >= 0 and weights.any()):
            raise UserError(f"The weights in {name!r} must be 0 or more, and not all 0.")
        return weights

    @functools.cached_property
    def heads(self) -> list[Head]:
        split = self.selection.split
        evidence = Evidence(
            split.rows,
            split.class_counts,
            lambda: (self._sample, self.row_weights),
            is_weighted=bool(self.recipe.weight),
        )
        return [task.head(evidence) for task in self.tasks]

    def network(self, functions: Functions) -> Network:
        """For a recipe whose `inputs` are settled."""
        recipe, earlier, names = self.recipe, self._earlier, list(self.recipe.inputs)
        is_users = names_function(recipe.model) and recipe.model != TABLE_MODEL and not earlier
        request = Request(
            inputs=[self._features[name] for name in names],
            heads=self.heads,
            token_usage=functools.partial(vocabulary.token_usage, self.selection),
            has_other_heads=bool(earlier and not earlier.suits(self.tasks, self.heads)),
            pooling=recipe.pooling,
            seed=recipe.seed,
            function=functions.find(recipe.model) if is_users else None,
            specs=functools.cache(lambda: self._specs(names)),
            sample=lambda: self._sample,
        )
        if not (earlier or names_function(recipe.model)):
            vocabulary.check_checkpoint(self.selection, request.inputs, recipe.model)
        keras.utils.set_random_seed(recipe.seed)
        if earlier:
            network = earlier.open_network(request)
        else:
            with folders.readable(recipe.model) as source:
                network = registry.build(self.kind, source, request, is_stored=False)
        network.tune(recipe)
        if not network.model.trainable_weights:
            raise UserError("The model has no weights left to train. Lower `freeze_layers`.")
        return network

    def _specs(self, names: list[str]) -> dict[str, Any]:
        """Of single rows, so that neither a batch size nor a width is fixed."""
        specs = self._load(names, None).batch(1).element_spec
        return {name: specs[name] for name in names}
