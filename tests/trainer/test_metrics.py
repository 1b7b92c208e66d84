import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, softmax
from sklearn import metrics as reference

from tfpipe.features import parse_feature
from tfpipe.tasks import task_for


def task(kind, **options):
    return task_for(parse_feature("y", {"kind": kind, **options}, ""))


def blocks(logits, labels):
    labels = labels.reshape(len(labels), -1).astype(float)
    return lambda: zip(np.array_split(logits, 7), np.array_split(labels, 7), strict=True)


@pytest.mark.parametrize("classes", [2, 5])
def test_single_label_metrics_equal_scikit_learns(classes):
    rng = np.random.default_rng(classes)
    labels = rng.integers(0, classes, 301)
    logits = np.round(rng.normal(size=(301, classes)) + np.eye(classes)[labels])  # With ties.
    found = (label := task("label", classes=list("abcde"[:classes]))).score(
        blocks(logits, labels), {}
    )
    scores, guesses = label.predictions(logits), logits.argmax(1)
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


@pytest.mark.parametrize("missing", [0, 0.3])
def test_multilabel_metrics_and_thresholds_equal_scikit_learns(missing):
    rng = np.random.default_rng(0)
    labels, known = rng.random((211, 3)) < 0.2, rng.random((211, 3)) >= missing
    logits = np.round(rng.normal(size=labels.shape) + 2 * labels, 1)
    multilabel, given = task("multilabel", classes=list("abc")), np.where(known, labels, np.nan)
    thresholds = multilabel.best_thresholds(blocks(logits, given))
    found, scores = multilabel.score(blocks(logits, given), thresholds), expit(logits)
    aucs = []
    for number, name in enumerate("abc"):
        truth, own = (each[known[:, number], number] for each in (labels, scores))
        precision, recall, _ = reference.precision_recall_curve(truth, own)
        best = (2 * precision * recall / (precision + recall + 1e-12)).max()
        chosen = own >= thresholds[name]
        assert found["f1"][name] == pytest.approx(best) == reference.f1_score(truth, chosen)
        assert (
            found["confusion_matrix"][number] == reference.confusion_matrix(truth, chosen).tolist()
        )
        assert found["mean_probability"][name] == pytest.approx(own.mean())
        aucs.append(reference.roc_auc_score(truth, own))
    assert found["macro_f1"] == pytest.approx(np.mean(list(found["f1"].values())))
    assert found["auc"] == pytest.approx(np.mean(aucs))
    assert found["loss"] == pytest.approx(reference.log_loss(labels[known], scores[known]))


def test_one_class_has_no_auc():
    label = task("label", classes=["a", "b"])
    assert label.score(blocks(np.zeros((9, 2)), np.zeros(9)), {})["auc"] is None


@pytest.mark.parametrize("seed", range(3))
def test_regression_metrics_equal_scikit_learns_and_scipys(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice([1, 2, 3, 5, 6], (300, 2))
    outputs = np.round(truth + rng.normal(seed, 1.5, truth.shape), 1)
    found = task("number").score(blocks(outputs[:, :1], truth[:, 0]), {})
    ours, theirs = outputs[:, 0], truth[:, 0]
    rounded = np.clip(np.round(ours), 1, 6).astype(int)
    assert found == pytest.approx(
        {
            "rows": 300,
            "loss": reference.mean_squared_error(theirs, ours),
            "rmse": reference.root_mean_squared_error(theirs, ours),
            "mae": reference.mean_absolute_error(theirs, ours),
            "pearson": stats.pearsonr(theirs, ours)[0],
            "spearman": stats.spearmanr(theirs, ours)[0],
            "qwk": reference.cohen_kappa_score(
                theirs, rounded, labels=range(1, 7), weights="quadratic"
            ),
        }
    )
    both = task("array", shape=[2]).score(blocks(outputs, truth + 0.5), {})
    assert both["rmse"] == pytest.approx(reference.root_mean_squared_error(truth + 0.5, outputs))
    assert both["qwk"] is None
