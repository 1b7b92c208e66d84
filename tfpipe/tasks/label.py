"""One class a row: a softmax."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from tfpipe.plumbing.errors import UserError, listing
from tfpipe.tasks import class_metrics
from tfpipe.tasks.base import Blocks, Column, Evidence, Task, Terms, mean_of_known
from tfpipe.tasks.class_metrics import Judged


class LabelTask(Task):
    kinds = ("label",)
    problem = "single_label_classification"
    monitors = class_metrics.MONITORS
    shifts_outputs = True
    is_balanced_by_default = True

    def check(self) -> None:
        if self.width < 2:
            raise UserError(f"The target {self.name!r} has one class only: {listing(self.names)}.")

    def _start(self, evidence: Evidence) -> dict[str, np.ndarray]:
        counts = np.array(evidence.class_counts[self.name], float)
        if evidence.is_weighted:
            rows, weights = evidence.sample()
            counts = np.bincount(rows[self.name] + 1, weights, self.width + 1)[1:]
        return {"bias": np.log((counts + 0.5) / (counts.sum() + 1))}

    def losses(self, outputs: Any, batch: dict[str, Any], terms: Terms) -> Any:
        """Drawing a class at w times its rate multiplies its odds by w, so the loss does too."""
        truth = hard = ops.cast(batch[self.name][:, None] == np.arange(self.width), "float32")
        log_rates = 0.0 if terms.log_rates is None else terms.log_rates[:, : self.width]
        if terms.is_soft:
            score = ops.clip(batch[f"{self.name}/score"], 0, 1)
            # The row was drawn at its own class's rate, but stands for a share of both.
            own = ops.sum(hard * log_rates, axis=1, keepdims=True)
            truth = ops.stack([1 - score, score], axis=1) * ops.exp(log_rates - own)
        spread = ops.mean(truth, axis=1, keepdims=True)
        truth = truth * (1 - terms.smoothing) + terms.smoothing * spread
        if terms.own_loss:
            losses = terms.own_losses(truth, outputs + log_rates)
        else:
            losses = -ops.sum(truth * ops.log_softmax(outputs + log_rates), axis=1, keepdims=True)
        return mean_of_known(losses, batch[self.name][:, None] >= 0)

    def activate(self, outputs: Any) -> Any:
        return ops.softmax(outputs)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(_log_softmax(outputs))

    def outputs_for(self, predictions: np.ndarray) -> np.ndarray:
        return class_metrics.log(predictions)

    def columns(self) -> dict[str, Column]:
        if self.width == 2:
            return {self.name: Column(1)}
        return {self.name: Column(0, self.names), **super().columns()}

    def truth_reader(self, theirs: Any, class_counts: dict[str, list[int]]) -> Callable:
        numbers = class_metrics.own_numbers(self.feature, theirs, class_counts[self.name])
        return lambda rows: np.append(numbers, np.nan)[rows[self.name], None]

    def truth_columns(self) -> list[str]:
        return []

    def score(self, blocks: Blocks, thresholds: dict[str, float]) -> dict[str, Any]:
        numbers = np.arange(self.width)

        def judged() -> Iterator[Judged]:
            for outputs, labels in blocks():
                logs, truth = _log_softmax(outputs), labels == numbers
                picked = logs.argmax(axis=1)[:, None] == numbers
                yield Judged(np.exp(logs), truth, picked, -logs[truth].sum())

        tally = class_metrics.Tally(judged, self.names, crosses=True)
        is_ranked = (numbers == 1) | (self.width > 2)
        return tally.metrics(is_ranked, tally.true + tally.chosen > 0, tally.crossed)


def _log_softmax(outputs: np.ndarray) -> np.ndarray:
    logs = outputs.astype(np.float64)
    logs -= logs.max(axis=1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(axis=1, keepdims=True))
    return logs
