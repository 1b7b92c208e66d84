"""Exact metrics of classes, from a block of rows at a time."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from tfpipe.features.classes import Categorical
from tfpipe.plumbing.errors import UserError, listing

MONITORS = {"loss": -1, "accuracy": 1, "auc": 1, "average_precision": 1, "macro_f1": 1}
MANY_CLASSES = 1000
"""Above this there is no confusion matrix, and only the classes that occur are listed."""


class Judged(NamedTuple):
    """All but `loss` are `[rows, classes]`."""

    scores: np.ndarray
    truth: np.ndarray
    picked: np.ndarray
    loss: float
    """Summed."""
    known: np.ndarray | None = None
    """If each class is judged apart. Where it is false, so are `truth` and `picked`."""


Judgements = Callable[[], Iterable[Judged]]


def log(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, np.finfo(np.float64).tiny))


def own_numbers(ours: Categorical, theirs: Categorical, counts: list[int]) -> np.ndarray:
    """A run's number for each of the shards' classes, which another conversion may shift."""
    numbers = np.array(ours.number_of(list(theirs.names)))
    if unknown := [theirs.names[n] for n in np.flatnonzero((np.array(counts) > 0) & (numbers < 0))]:
        raise UserError(f"The shards hold classes that the run never saw: {listing(unknown)}.")
    return numbers


def _pairs(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Class and score as one complex number, since NumPy sorts those by one and then the other."""
    return np.nonzero(chosen)[1] + 1j * scores[chosen]


class _Curves:
    """Every class's ROC curve at its steps, which are the distinct scores of its positive rows.

    Negative rows are only counted between the steps, so memory does not grow with rows x classes.
    """

    def __init__(self, positives: list[np.ndarray], blocks: Judgements, classes: int) -> None:
        steps, self.gained = np.unique(np.concatenate(positives), return_counts=True)
        self.owner, self.score = steps.real.astype(np.int64), steps.imag
        lowest = np.full(classes, np.inf)
        np.minimum.at(lowest, self.owner, self.score)
        reaching, self.tied, rows = np.zeros(len(steps)), np.zeros(len(steps)), np.zeros(classes)
        # The best negative between each step and the next, and below each class's first.
        top, bottom = self.score.copy(), np.zeros(classes)
        for scores, truth, _, _, known in blocks():
            if known is not None:
                scores = np.where(known, scores, -1)
            rows += len(scores) if known is None else known.sum(axis=0)
            is_low = scores < lowest
            bottom = np.maximum(bottom, scores.max(axis=0, where=is_low, initial=0))
            negatives = np.sort(_pairs(scores, ~(truth | is_low)))
            step = np.searchsorted(steps, negatives, "right") - 1
            reaching += np.bincount(step, minlength=len(steps))
            self.tied += np.bincount(step, steps[step] == negatives, len(steps))
            np.maximum.at(top, step, negatives.imag)
        self.hits, self.misses = self._from_above(self.gained), self._from_above(reaching)
        self.positives = np.bincount(self.owner, self.gained, classes)
        self.negatives = rows - self.positives
        self.next_lower = np.where(
            self.score == lowest[self.owner], bottom[self.owner], np.roll(top, 1)
        )

    def _from_above(self, counts: np.ndarray) -> np.ndarray:
        """For each step, the sum over it and its class's higher ones."""
        before = np.append(0, np.cumsum(counts))
        return before[np.searchsorted(self.owner, self.owner, "right")] - before[:-1]

    def ranking(self, is_ranked: np.ndarray) -> tuple[float | None, float | None]:
        """ROC AUC and average precision, averaged over the classes that define them."""
        kept = is_ranked & (self.positives > 0) & (self.negatives > 0)
        if not kept.any():
            return None, None

        def mean(values: np.ndarray) -> np.ndarray:
            sums = np.bincount(self.owner, self.gained * values, len(kept))
            return sums[kept] / self.positives[kept]

        auc = 1 - mean(self.misses - self.tied / 2) / self.negatives[kept]
        return float(auc.mean()), float(mean(self.hits / (self.hits + self.misses)).mean())


def best_thresholds(blocks: Judgements, classes: int) -> list[float]:
    """For each label, the cut with the highest F1, midway between two neighbouring scores."""
    curves = _Curves([_pairs(each.scores, each.truth) for each in blocks()], blocks, classes)
    f1 = curves.hits / (curves.hits + curves.misses + curves.positives[curves.owner])
    order = np.lexsort((f1, curves.owner))
    best = order[np.diff(curves.owner, append=classes) > 0]
    thresholds = np.full(classes, 0.5)
    thresholds[curves.owner[best]] = (curves.score[best] + curves.next_lower[best]) / 2
    return thresholds.tolist()


class Tally:
    """For each class, its rows that are `known`, `true`, `chosen`, and `both` of those."""

    def __init__(self, blocks: Judgements, classes: tuple[str, ...], crosses: bool = False) -> None:
        """With `crosses`, `crossed` counts the rows by true and by picked class."""
        count, self._classes, positives = len(classes), classes, []
        self._rows, self._losses, self._loss, self._right = 0, 0, 0.0, 0
        self.known, self.true, self.chosen, self.both = np.zeros((4, count), np.int64)
        self._probability = np.zeros(count)
        self.crossed = np.zeros((count, count) if count <= MANY_CLASSES else 0, np.int64)
        for scores, truth, picked, loss, known in blocks():
            self._rows, self._loss = self._rows + len(scores), self._loss + loss
            self._losses += len(scores) if known is None else int(known.sum())
            self._right += int((truth == picked).all(axis=1).sum())
            self.known += len(scores) if known is None else known.sum(axis=0)
            self.true += truth.sum(axis=0)
            self.chosen += picked.sum(axis=0)
            self.both += (truth & picked).sum(axis=0)
            self._probability += scores.sum(axis=0, where=True if known is None else known)
            if crosses and self.crossed.size:
                np.add.at(self.crossed, (truth.argmax(axis=1), picked.argmax(axis=1)), 1)
            positives.append(_pairs(scores, truth))
        self._curves = _Curves(positives, blocks, count)

    def metrics(
        self, is_ranked: np.ndarray, is_averaged: np.ndarray, confusion: np.ndarray
    ) -> dict[str, Any]:
        """The flags mark the classes that count in AUC and in macro-F1."""
        is_few, known = len(self._classes) <= MANY_CLASSES, np.maximum(self.known, 1)
        f1 = 2 * self.both / np.maximum(self.true + self.chosen, 1)
        auc, average_precision = self._curves.ranking(is_ranked)
        listed = np.flatnonzero((self.true > 0) | is_few)

        def by_class(values: np.ndarray) -> dict[str, float]:
            return {self._classes[n]: float(values[n]) for n in listed}

        return {
            "rows": self._rows,
            "loss": float(self._loss / self._losses),
            "accuracy": self._right / self._rows,
            "auc": auc,
            "average_precision": average_precision,
            "macro_f1": float(f1[is_averaged].mean()),
            "f1": by_class(f1),
            "true_rate": by_class(self.true / known),
            "mean_probability": by_class(self._probability / known),
            "confusion_matrix": confusion.tolist() if is_few else None,
        }
