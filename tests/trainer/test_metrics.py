import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as reference

from tfpipe.trainer import metrics


def blocks(logits, labels):
    return lambda: zip(np.array_split(logits, 7), np.array_split(labels, 7), strict=True)


@pytest.mark.parametrize("classes", [2, 5])
def test_single_label_metrics_equal_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(0, classes, 301)
    logits = np.round(rng.normal(size=(301, classes)) + np.eye(classes)[labels])  # With ties.
    found = metrics.score(blocks(logits, labels), tuple("abcde"[:classes]), None)
    scores, guesses = metrics.probabilities(logits, False), logits.argmax(1)
    np.testing.assert_allclose(scores, softmax(logits, 1))
    ranked = (labels, scores[:, 1]) if classes == 2 else (np.eye(classes)[labels], scores)
    assert found["auc"] == pytest.approx(reference.roc_auc_score(*ranked))
    assert found["average_precision"] == pytest.approx(reference.average_precision_score(*ranked))
    assert found["loss"] == pytest.approx(reference.log_loss(labels, scores))
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(labels, guesses))
    assert found["macro_f1"] == pytest.approx(reference.f1_score(labels, guesses, average="macro"))
    assert list(found["f1"].values()) == pytest.approx(
        reference.f1_score(labels, guesses, average=None)
    )
    assert found["confusion_matrix"] == reference.confusion_matrix(labels, guesses).tolist()


def test_multilabel_metrics_and_thresholds_equal_scikit_learns():
    rng = np.random.default_rng(0)
    labels = rng.random((211, 3)) < 0.2
    logits = np.round(rng.normal(size=labels.shape) + 2 * labels, 1)
    scores = expit(logits)
    thresholds = metrics.best_thresholds(blocks(logits, labels), 3)
    found, chosen = (
        metrics.score(blocks(logits, labels), tuple("abc"), thresholds),
        scores >= thresholds,
    )
    for number, f1 in enumerate(found["f1"].values()):
        precision, recall, _ = reference.precision_recall_curve(
            labels[:, number], scores[:, number]
        )
        assert f1 == pytest.approx((2 * precision * recall / (precision + recall + 1e-12)).max())
    assert found["macro_f1"] == pytest.approx(reference.f1_score(labels, chosen, average="macro"))
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, scores))
    assert found["loss"] == pytest.approx(reference.log_loss(labels.ravel(), scores.ravel()))
    assert (
        found["confusion_matrix"] == reference.multilabel_confusion_matrix(labels, chosen).tolist()
    )


def test_one_class_has_no_auc():
    assert (
        metrics.score(blocks(np.zeros((3, 2)), np.zeros(3, int)), ("a", "b"), None)["auc"] is None
    )
