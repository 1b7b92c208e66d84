"""Numbers: the squared error, in units of the target's own spread."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from tfpipe.plumbing.errors import UserError
from tfpipe.tasks.base import Blocks, Column, Evidence, Rows, Task, Terms, mean_of_known


class RegressionTask(Task):
    kinds = ("number", "array")
    problem = "regression"
    monitors = {"loss": -1, "rmse": -1, "mae": -1, "pearson": 1, "spearman": 1, "qwk": 1}  # noqa: RUF012
    served_as = ("values", "names")

    @property
    def names(self) -> tuple[str, ...]:
        if not self.feature.shape:
            return (self.name,)
        columns, size = self.feature.columns, self.feature.size
        return columns if len(columns) == size > 1 else tuple(map(str, range(size)))

    @property
    def default_monitor(self) -> str:
        return "rmse"

    def _start(self, evidence: Evidence) -> dict[str, np.ndarray]:
        rows, weights = evidence.sample()
        values = np.ma.masked_invalid(self._truth(rows))
        if not values.count():
            raise UserError(f"The target {self.name!r} has no value in the training rows.")
        mean: Any = np.ma.average(values, axis=0, weights=weights)
        spread = (
            np.ma.filled(np.ma.average((values - mean) ** 2, axis=0, weights=weights), 0) ** 0.5
        )
        return {"offset": mean.filled(0), "scale": np.where(spread > 0, spread, 1)}

    def losses(self, outputs: Any, batch: dict[str, Any], terms: Terms) -> Any:
        truth = ops.reshape(ops.cast(batch[self.name], "float32"), (-1, self.width))
        known = ops.logical_not(ops.isnan(truth))
        if (present := batch.get(f"{self.name}/present")) is not None:
            known = ops.logical_and(known, present[:, None])
        # Even a masked NaN would reach the gradient.
        truth = ops.where(known, truth, ops.stop_gradient(outputs))
        if terms.own_loss:
            return mean_of_known(terms.own_losses(truth, outputs), known)
        return mean_of_known(ops.square((outputs - truth) / terms.scale), known)

    def activate(self, outputs: Any) -> Any:
        return outputs

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.astype(np.float64)

    def outputs_for(self, predictions: np.ndarray) -> np.ndarray:
        return predictions

    def columns(self) -> dict[str, Column]:
        return super().columns() if self.feature.shape else {self.name: Column(0)}

    def truth_reader(self, theirs: Any, class_counts: dict[str, list[int]]) -> Callable:
        if RegressionTask(theirs) != self:
            raise UserError(f"{self.name!r} has other columns or another shape than in the run.")
        return self._truth

    def _truth(self, rows: Rows) -> np.ndarray:
        values = rows[self.name].reshape(-1, self.width).astype(np.float64)
        return np.where(np.reshape(rows.get(f"{self.name}/present", True), (-1, 1)), values, np.nan)

    def score(self, blocks: Blocks, thresholds: dict[str, float]) -> dict[str, Any]:
        """For an array, the mean over its columns."""
        found, truth = (
            np.concatenate(each, dtype=np.float64) for each in zip(*blocks(), strict=True)
        )
        columns = {
            name: _metrics(ours[known], theirs[known])
            for name, ours, theirs, known in zip(
                self.names, found.T, truth.T, ~np.isnan(truth.T), strict=True
            )
            if known.any()
        }
        metrics: dict[str, Any] = {"rows": len(truth)}
        for name in self.monitors:
            values = [value for each in columns.values() if (value := each[name]) is not None]
            metrics[name] = float(np.mean(values)) if values else None
        return metrics | ({"columns": columns} if self.feature.shape else {})


def _metrics(found: np.ndarray, truth: np.ndarray) -> dict[str, float | None]:
    squared = float(np.mean((found - truth) ** 2))
    return {
        "loss": squared,
        "rmse": squared**0.5,
        "mae": float(np.abs(found - truth).mean()),
        "pearson": _correlation(found, truth),
        "spearman": _correlation(_ranks(found), _ranks(truth)),
        "qwk": _kappa(found, truth),
    }


def _correlation(first: np.ndarray, second: np.ndarray) -> float | None:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else None


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share their mean rank."""
    _, of_value, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[of_value]


def _kappa(found: np.ndarray, truth: np.ndarray) -> float | None:
    """Cohen's, with quadratic weights, of predictions rounded into the range of the scores."""
    if (truth != np.round(truth)).any() or not np.ptp(truth):
        return None
    found = np.clip(np.round(found), truth.min(), truth.max())
    by_chance = found.var() + truth.var() + (found.mean() - truth.mean()) ** 2
    return float(1 - np.mean((found - truth) ** 2) / by_chance)
