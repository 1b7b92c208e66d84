"""Exact metrics from all rows' logits. A figure that the rows cannot define is None."""

from typing import Any

import numpy as np


def probabilities(logits: np.ndarray, is_multilabel: bool) -> np.ndarray:
    return np.exp(_log_probabilities(logits, is_multilabel))


def _log_probabilities(logits: np.ndarray, is_multilabel: bool) -> np.ndarray:
    logits = logits.astype(np.float64)
    if is_multilabel:
        return -np.logaddexp(0, -logits)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def _curve(truth: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each distinct score, highest first, with the true and false positives at or above it."""
    order = np.argsort(-scores)
    ends = np.flatnonzero(np.diff(scores[order], append=-1))
    hits = np.cumsum(truth[order])[ends]
    return scores[order][ends], hits, ends + 1 - hits


def _ranking(truth: np.ndarray, scores: np.ndarray) -> tuple[float, float] | None:
    """ROC AUC and average precision."""
    if truth.all() or not truth.any():
        return None
    _, hits, misses = _curve(truth, scores)
    auc = np.trapezoid(np.append(0, hits) / hits[-1], np.append(0, misses) / misses[-1])
    return float(auc), float(np.sum(np.diff(hits, prepend=0) / hits[-1] * hits / (hits + misses)))


def best_thresholds(truth: np.ndarray, scores: np.ndarray) -> list[float]:
    """For each label, the cut with the highest F1, midway between two neighbouring scores."""
    thresholds = []
    for marks, column in zip(truth.T > 0, scores.T, strict=True):
        cuts, hits, misses = _curve(marks, column)
        best = np.argmax(hits / (hits + misses + hits[-1]))
        thresholds.append(float(np.append(cuts, 0)[best : best + 2].mean()) if hits[-1] else 0.5)
    return thresholds


def score(
    logits: np.ndarray, labels: np.ndarray, classes: tuple[str, ...], thresholds: list[float] | None
) -> dict[str, Any]:
    """`labels` are class numbers or, with `thresholds`, a 0 or 1 for each row and class."""
    is_multilabel = thresholds is not None
    logs = _log_probabilities(logits, is_multilabel)
    scores = np.exp(logs)
    if thresholds is not None:
        truth, chosen = labels > 0, scores >= thresholds
        loss = -np.where(truth, logs, logs - logits).mean()
        confusion = np.stack([np.bincount(each, minlength=4) for each in (2 * truth + chosen).T])
        confusion = confusion.reshape(-1, 2, 2)
    else:
        numbers, guesses = np.arange(len(classes)), scores.argmax(axis=1)
        truth, chosen = labels[:, None] == numbers, guesses[:, None] == numbers
        loss = -logs[truth].mean()
        confusion = np.zeros((len(classes),) * 2, np.int64)
        np.add.at(confusion, (labels, guesses), 1)

    mentions = truth.sum(axis=0) + chosen.sum(axis=0)
    f1 = 2 * (truth & chosen).sum(axis=0) / np.maximum(mentions, 1)
    ranked = [1] if len(classes) == 2 and not is_multilabel else range(len(classes))
    rankings = list(filter(None, (_ranking(truth[:, n], scores[:, n]) for n in ranked)))
    auc, average_precision = np.mean(rankings, axis=0).tolist() if rankings else (None, None)
    return {
        "rows": len(labels),
        "loss": float(loss),
        "accuracy": float((truth == chosen).all(axis=1).mean()),
        "auc": auc,
        "average_precision": average_precision,
        "macro_f1": float(f1.mean() if is_multilabel else f1[mentions > 0].mean()),
        "f1": dict(zip(classes, f1.tolist(), strict=True)),
        "true_rate": dict(zip(classes, truth.mean(axis=0).tolist(), strict=True)),
        "mean_probability": dict(zip(classes, scores.mean(axis=0).tolist(), strict=True)),
        "confusion_matrix": confusion.tolist(),
    }
