"""Any number of classes a row: a sigmoid for each."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from keras import ops

from tfpipe.plumbing.errors import UserError
from tfpipe.tasks import class_metrics
from tfpipe.tasks.base import Blocks, Evidence, Rows, Task, Terms, mean_of_known
from tfpipe.tasks.class_metrics import Judged


class MultilabelTask(Task):
    kinds = ("multilabel",)
    problem = "multi_label_classification"
    monitors = class_metrics.MONITORS

    def _start(self, evidence: Evidence) -> dict[str, np.ndarray]:
        counts, total = np.array(evidence.class_counts[self.name]), np.array(evidence.rows)
        if evidence.is_weighted or self.feature.missing:
            rows, weights = evidence.sample()
            known = rows.get(f"{self.name}/present", np.ones(len(weights)))
            counts, total = weights @ rows[self.name], weights @ known
        return {"bias": np.log((counts + 0.5) / (total - counts + 0.5))}

    def losses(self, outputs: Any, batch: dict[str, Any], terms: Terms) -> Any:
        truth = ops.clip(batch[f"{self.name}/score"], 0, 1) if terms.is_soft else batch[self.name]
        truth = truth * (1 - terms.smoothing) + terms.smoothing / 2
        if terms.own_loss:
            losses = terms.own_losses(truth, outputs)
            if self.feature.missing and losses.shape[1] != self.width:
                raise UserError(
                    f"{self.name!r} has empty cells, so `loss` must give a value for each class."
                )
        else:
            losses = ops.softplus(outputs) - truth * outputs
        return mean_of_known(losses, batch.get(f"{self.name}/present", truth >= 0))

    def activate(self, outputs: Any) -> Any:
        return ops.sigmoid(outputs)

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return np.exp(-np.logaddexp(0, -outputs.astype(np.float64)))

    def outputs_for(self, predictions: np.ndarray) -> np.ndarray:
        return class_metrics.log(predictions) - class_metrics.log(1 - predictions)

    def truth_reader(self, theirs: Any, class_counts: dict[str, list[int]]) -> Callable:
        numbers = class_metrics.own_numbers(self.feature, theirs, class_counts[self.name])

        def read(rows: Rows) -> np.ndarray:
            flags = np.where(rows.get(f"{self.name}/present", True), rows[self.name], np.nan)
            truth = np.zeros((len(flags), self.width), np.float32)
            truth[:, numbers[numbers >= 0]] = flags[:, numbers >= 0]
            return truth

        return read

    def best_thresholds(self, blocks: Blocks) -> dict[str, float]:
        cuts = class_metrics.best_thresholds(lambda: self._judged(blocks, {}), self.width)
        return dict(zip(self.names, cuts, strict=True))

    def score(self, blocks: Blocks, thresholds: dict[str, float]) -> dict[str, Any]:
        tally = class_metrics.Tally(lambda: self._judged(blocks, thresholds), self.names)
        true, chosen, both = tally.true, tally.chosen, tally.both
        outcomes = [tally.known - true - chosen + both, chosen - both, true - both, both]
        counts = tally.known > 0
        return tally.metrics(counts, counts, np.stack(outcomes, axis=1).reshape(-1, 2, 2))

    def _judged(self, blocks: Blocks, thresholds: dict[str, float]) -> Iterator[Judged]:
        cuts = np.array([thresholds.get(name, 0.5) for name in self.names])
        for outputs, flags in blocks():
            known, truth, scores = ~np.isnan(flags), flags > 0, self.predictions(outputs)
            losses = np.logaddexp(0, np.where(truth, -outputs, outputs), dtype=np.float64)
            yield Judged(scores, truth, (scores >= cuts) & known, losses[known].sum(), known)
