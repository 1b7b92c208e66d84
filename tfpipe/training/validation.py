"""Scoring the network while it trains."""

from typing import Any

from tfpipe.backends.base import Backend
from tfpipe.loader.selection import Selection
from tfpipe.models.network import Network
from tfpipe.prediction.passing import Pass
from tfpipe.prediction.scoring import Scoring
from tfpipe.runs.learnt import Overlap
from tfpipe.runs.run import Run


class Validator:
    def __init__(
        self, run: Run, network: Network, backend: Backend, selection: Selection, overlap: Overlap
    ) -> None:
        self._run, self._score, self.overlap = run, Scoring(run.tasks, selection), overlap
        self.outputs = Pass(run, network, backend, selection, self._score.keys)

    def __call__(self) -> dict[str, Any]:
        """As in `metrics.json`: `validation`, and the best thresholds."""
        metrics, thresholds = self._score(self.outputs, self.overlap.is_learnt)
        found = {"thresholds": thresholds.pop(self._run.tasks[0].name, None)}
        found["further_thresholds"] = thresholds  # type: ignore[assignment]
        return {"validation": metrics} | {key: each for key, each in found.items() if each}

    def merit(self, result: dict[str, Any]) -> tuple[float, float]:
        """The loss breaks ties, and stands in for a metric that the rows cannot define."""
        metrics, monitor = result["validation"], self._run.recipe.monitor or "loss"
        return (metrics[monitor] or 0) * self._run.tasks[0].monitors[monitor], -metrics["loss"]
