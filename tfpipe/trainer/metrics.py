"""Exact metrics, from a block of rows at a time. A figure that the rows cannot define is None."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Blocks = Callable[[], Iterable[tuple[np.ndarray, np.ndarray]]]
"""Gives logits and labels anew at each call: class numbers or, if multilabel, rows of flags."""

MANY_CLASSES = 1000
"""Above this there is no confusion matrix, and only the classes that occur are listed."""


def probabilities(logits: np.ndarray, is_multilabel: bool) -> np.ndarray:
    return np.exp(_log_probabilities(logits, is_multilabel))


def _log_probabilities(logits: np.ndarray, is_multilabel: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    if is_multilabel:
        return -np.logaddexp(0, -logits)
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def _truth(labels: np.ndarray, classes: int) -> np.ndarray:
    return labels > 0 if labels.ndim == 2 else labels[:, None] == np.arange(classes)


def _scores_and_truth(blocks: Blocks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    for logits, labels in blocks():
        yield probabilities(logits, labels.ndim == 2), _truth(labels, logits.shape[1])


def _pairs(scores: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """Class and score as one complex number, since NumPy sorts those by one and then the other."""
    return np.nonzero(chosen)[1] + 1j * scores[chosen]


class _Curves:
    """Every class's ROC curve at its steps, which are the distinct scores of its positive rows.

    Negative rows are only counted between the steps, so memory does not grow with rows x classes.
    """

    def __init__(self, positives: list[np.ndarray], blocks: Blocks, classes: int) -> None:
        steps, self.gained = np.unique(np.concatenate(positives), return_counts=True)
        self.owner, self.score = steps.real.astype(np.int64), steps.imag
        lowest = np.full(classes, np.inf)
        np.minimum.at(lowest, self.owner, self.score)
        reaching, self.tied, rows = np.zeros(len(steps)), np.zeros(len(steps)), 0
        # The best negative between each step and the next, and below each class's first.
        top, bottom = self.score.copy(), np.zeros(classes)
        for scores, truth in _scores_and_truth(blocks):
            rows, is_low = rows + len(scores), scores < lowest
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


def best_thresholds(blocks: Blocks, classes: int) -> list[float]:
    """For each label, the cut with the highest F1, midway between two neighbouring scores."""
    curves = _Curves([_pairs(*each) for each in _scores_and_truth(blocks)], blocks, classes)
    f1 = curves.hits / (curves.hits + curves.misses + curves.positives[curves.owner])
    order = np.lexsort((f1, curves.owner))
    best = order[np.diff(curves.owner, append=classes) > 0]
    thresholds = np.full(classes, 0.5)
    thresholds[curves.owner[best]] = (curves.score[best] + curves.next_lower[best]) / 2
    return thresholds.tolist()


def score(
    blocks: Blocks, classes: tuple[str, ...], thresholds: list[float] | None
) -> dict[str, Any]:
    """`thresholds` are given for a multilabel target, and only then."""
    count, is_multilabel, cuts = len(classes), thresholds is not None, np.array(thresholds)
    rows, loss, right, positives = 0, 0.0, 0, []
    true, chosen, both, probability = np.zeros((4, count))
    confusion: Any = np.zeros((count, count), np.int64) if count <= MANY_CLASSES else None
    for logits, labels in blocks():
        logs, truth = _log_probabilities(logits, is_multilabel), _truth(labels, count)
        scores = np.exp(logs)
        if is_multilabel:
            picked = scores >= cuts
            loss -= np.where(truth, logs, logs - logits).sum() / count
        else:
            picked = _truth(guesses := scores.argmax(axis=1), count)
            loss -= logs[truth].sum()
            if confusion is not None:
                np.add.at(confusion, (labels, guesses), 1)
        rows, right = rows + len(labels), right + int((truth == picked).all(axis=1).sum())
        true += truth.sum(axis=0)
        chosen += picked.sum(axis=0)
        both += (truth & picked).sum(axis=0)
        probability += scores.sum(axis=0)
        positives.append(_pairs(scores, truth))

    if is_multilabel and confusion is not None:
        outcomes = [rows - true - chosen + both, chosen - both, true - both, both]
        confusion = np.stack(outcomes, axis=1).astype(np.int64).reshape(-1, 2, 2)
    f1 = 2 * both / np.maximum(true + chosen, 1)
    is_ranked = (np.arange(count) == 1) | (is_multilabel or count > 2)
    auc, average_precision = _Curves(positives, blocks, count).ranking(is_ranked)
    listed = np.flatnonzero((true > 0) | (count <= MANY_CLASSES))

    def by_class(values: np.ndarray) -> dict[str, float]:
        return dict(zip([classes[n] for n in listed], values[listed].tolist(), strict=True))

    return {
        "rows": rows,
        "loss": float(loss / rows),
        "accuracy": right / rows,
        "auc": auc,
        "average_precision": average_precision,
        "macro_f1": float(f1.mean() if is_multilabel else f1[true + chosen > 0].mean()),
        "f1": by_class(f1),
        "true_rate": by_class(true / rows),
        "mean_probability": by_class(probability / rows),
        "confusion_matrix": None if confusion is None else confusion.tolist(),
    }
