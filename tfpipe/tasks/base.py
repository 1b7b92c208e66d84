"""What every task provides."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from keras import ops

from tfpipe.plumbing.errors import UserError

Blocks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
"""Gives a task's outputs and the truth, a block of rows at a time, anew at each call."""
Rows = dict[str, np.ndarray]
"""Some rows, as the loader gives them."""


@dataclass(frozen=True)
class Head:
    """The outputs that a model must have for a task: `raw * scale + offset`."""

    names: tuple[str, ...]
    problem: str
    """As transformers calls it."""
    bias: np.ndarray | float = 0.0
    """What a new layer's raw outputs should start at."""
    scale: np.ndarray | float = 1.0
    offset: np.ndarray | float = 0.0


def along_outputs(heads: Sequence[Head], field: str) -> np.ndarray:
    """`bias`, `scale` or `offset` for each output of all heads."""
    parts = [np.broadcast_to(getattr(head, field), len(head.names)) for head in heads]
    return np.concatenate(parts, dtype=np.float32)


@dataclass(frozen=True)
class Evidence:
    """What is known of the training rows before training."""

    rows: int
    class_counts: dict[str, list[int]]
    sample: Callable[[], tuple[Rows, np.ndarray]]
    """Some of the rows, and their weights."""
    is_weighted: bool


@dataclass(frozen=True)
class Terms:
    """What a loss takes besides the outputs and the batch."""

    smoothing: float
    is_soft: bool
    own_loss: Callable | None
    scale: Any
    log_rates: Any
    """`[rows, strata]`: log of the drawn rate over the natural one. None if it is not balanced."""

    def own_losses(self, truth: Any, outputs: Any) -> Any:
        """`[rows, 1]`, or one for each output."""
        assert self.own_loss
        losses = ops.cast(self.own_loss(truth, outputs), "float32")
        if len(losses.shape) not in (1, 2):
            raise UserError("A `loss` must return one value for each row, not their mean.")
        return losses if len(losses.shape) == 2 else losses[:, None]


def mean_of_known(losses: Any, known: Any) -> Any:
    """For each row. A loss of the whole row counts if any of its values is known."""
    if losses.shape[1] == 1:
        known = ops.any(known, axis=1, keepdims=True)
    return ops.mean(ops.where(known, losses, 0.0), axis=1)


class Column(NamedTuple):
    """Of a prediction: one output or, given `classes`, the likeliest of as many from there on."""

    first: int
    classes: tuple[str, ...] = ()
    plus: tuple[int, ...] = ()
    """Further outputs to add to it."""


@dataclass(frozen=True, eq=False)
class Task:
    kinds: ClassVar[tuple[str, ...]]
    """Of the features that it learns."""
    problem: ClassVar[str]
    monitors: ClassVar[dict[str, int]]
    """Its scalar metrics, each with 1 if higher is better and else -1."""
    served_as: ClassVar[tuple[str, str]] = ("probabilities", "classes")
    """What an export calls its predictions, and their names."""
    shifts_outputs: ClassVar[bool] = False
    """Whether its loss can undo its own balancing by `log_rates`. If not, rows are weighted."""
    is_balanced_by_default: ClassVar[bool] = False

    feature: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and other.names == self.names

    @property
    def name(self) -> str:
        return self.feature.name

    @property
    def names(self) -> tuple[str, ...]:
        """Of its outputs."""
        return self.feature.names

    @property
    def width(self) -> int:
        return len(self.names)

    @property
    def default_monitor(self) -> str:
        return "auc" if self.width == 2 else "macro_f1"

    @property
    def has_scores(self) -> bool:
        """Whether it can learn soft labels."""
        return f"{self.name}/score" in self.feature.outputs()

    def check(self) -> None:
        """Raises if there is nothing to learn."""

    def head(self, evidence: Evidence | None = None) -> Head:
        """Without evidence, for a model that is already trained."""
        return Head(self.names, self.problem, **(self._start(evidence) if evidence else {}))

    def _start(self, evidence: Evidence) -> dict[str, np.ndarray]:
        """The fields of `Head` with which a new one predicts the rows' natural mean."""
        raise NotImplementedError

    def losses(self, outputs: Any, batch: dict[str, Any], terms: Terms) -> Any:
        """One for each row, in `keras.ops`. A missing value adds nothing."""
        raise NotImplementedError

    def activate(self, outputs: Any) -> Any:
        """`predictions` in `keras.ops`."""
        raise NotImplementedError

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def outputs_for(self, predictions: np.ndarray) -> np.ndarray:
        """The inverse, to score an average."""
        raise NotImplementedError

    def columns(self) -> dict[str, Column]:
        return {f"{self.name}:{name}": Column(n) for n, name in enumerate(self.names)}

    def truth_reader(self, theirs: Any, class_counts: dict[str, list[int]]) -> Callable:
        """For the feature of other shards: `Rows` -> float `[rows, ...]`, NaN where missing."""
        raise NotImplementedError

    def truth_columns(self) -> list[str]:
        """Names for the truth beside predictions, unless the index holds it."""
        return [f"{name}/true" for name in self.columns()]

    def best_thresholds(self, blocks: Blocks) -> dict[str, float]:
        return {}

    def score(self, blocks: Blocks, thresholds: dict[str, float]) -> dict[str, Any]:
        """Of rows that have some true value. A figure that they cannot define is None."""
        raise NotImplementedError
