"""The tasks' losses, weighted, and corrected so that balancing shifts no prediction.

A class that is drawn at w times its natural rate has its odds multiplied by w. A task of one class
a row can undo that in its loss. All other balancing of targets is undone by weighting the rows.
Both hold within each group of the balanced features that are no targets.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from keras import ops

from tfpipe.backends.base import State
from tfpipe.loader.balance import Mix
from tfpipe.recipe import Recipe
from tfpipe.tasks import with_places
from tfpipe.tasks.base import Head, Task, Terms, along_outputs

_NEVER_DRAWN = 1e-9


@dataclass(frozen=True)
class Objective:
    tasks: list[Task]
    heads: list[Head]
    own_losses: list[Callable | None]
    mix: Mix
    recipe: Recipe

    @property
    def keys(self) -> list[str]:
        """What it needs of a batch, besides the cell."""
        own = (key for task in self.tasks for key in task.feature.outputs())
        wanted = [key for key in own if self.recipe.soft_labels or not key.endswith("/score")]
        return wanted + ([self.recipe.weight] if self.recipe.weight else [])

    def facts(self, epoch: int) -> dict[str, np.ndarray]:
        mix, targets = self.mix, {task.name for task in self.tasks}
        drawn = mix.mean_quotas(min(epoch, mix.moving_epochs))
        given = [n for n, name in enumerate(mix.features) if name not in targets]
        # A filler row's cell is -1.
        facts = {"class_of_cell": np.append(0, mix.class_of_cell).astype(np.int32)}
        facts["scale"] = along_outputs(self.heads, "scale")

        def rates(columns: list[int]) -> tuple[np.ndarray, np.ndarray]:
            """Each class's group by these features, and that group's drawn over natural rate."""
            groups = np.unique(mix.strata[:, columns], axis=0, return_inverse=True)[1].ravel()
            return groups, (np.bincount(groups, drawn) / np.bincount(groups, mix.counts))[groups]

        for number, task in enumerate(self.tasks if mix.features else []):
            groups, kept_rates = group_rates = rates(given)
            if task.shifts_outputs and task.name in mix.features:
                own = mix.features.index(task.name)
                kept_rates = rates([*given, own])[1]
                # A class that the group lacks counts at the group's mean rate.
                table = np.ones((groups.max() + 1, len(task.feature.stratum_names)))
                table[groups] = group_rates[1][:, None]
                table[groups, mix.strata[:, own]] = kept_rates
                facts[f"log_rates/{number}"] = np.log(np.maximum(table, _NEVER_DRAWN), dtype="f4")
                facts["group"] = groups.astype(np.int32)
            if targets & {*mix.features} - ({task.name} if task.shifts_outputs else set()):
                factors = kept_rates / np.maximum(drawn / mix.counts, _NEVER_DRAWN)
                facts[f"factors/{number}"] = factors.astype(np.float32)
        return facts

    def total(self, outputs: Any, batch: dict[str, Any], facts: State) -> tuple[Any, Any]:
        """The sum of the rows' weighted losses, and of their weights."""
        recipe, labels, weights = self.recipe, batch["labels"], batch["sample_weight"]
        if recipe.weight:
            given = ops.cast(labels[recipe.weight], "float32")
            weights *= ops.where(given >= 0, given, np.nan)  # Which stops the run.
        classes, total = ops.take(facts["class_of_cell"], batch["cell"] + 1), 0.0
        for number, (task, place) in enumerate(with_places(self.tasks)):
            if (log_rates := facts.get(f"log_rates/{number}")) is not None:
                log_rates = ops.take(log_rates, ops.take(facts["group"], classes), axis=0)
            terms = Terms(
                smoothing=recipe.label_smoothing,
                is_soft=recipe.soft_labels and task.has_scores,
                own_loss=self.own_losses[number],
                scale=facts["scale"][place],
                log_rates=log_rates,
            )
            losses = task.losses(outputs[:, place], labels, terms) * weights
            if (factors := facts.get(f"factors/{number}")) is not None:
                losses *= ops.take(factors, classes)
            total += ops.sum(losses) * recipe.target_weights[number]
        return total, ops.sum(weights)
