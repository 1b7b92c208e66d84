"""Classes come from the training data; `train_only` rows and given folds."""

import numpy as np
import pandas as pd
import pytest
import support

import tfpipe
from tfpipe import UserError
from tfpipe.inspection.report import summary


def convert(folder, train, test=None, on_error="fail", **feature):
    splits = {"train": train} | ({} if test is None else {"test": test})
    frames = {name: pd.DataFrame({"n": range(len(y)), "y": y}) for name, y in splits.items()}
    features = {"n": "number", "y": {"kind": "label", **feature}}
    return support.convert(folder, None, features, spec={"splits": frames}, on_error=on_error)


@pytest.mark.parametrize(
    ("train", "test", "feature"),
    [
        ([0, 1], [-1, -1], {}),
        ([0, 1], [-1, -1], {"classes": [0, 1]}),
        ([0, 1], [0.5, 0.5], {}),
        ([0, 1], [None, None], {}),
        (["a", "b"], ["", "NA", "?"], {}),
        (["a", "b"], [0, 0], {}),
        (["a", "b"], ["unknown"] * 2, {}),
        ([0.1, 0.9], [-1, -1], {"threshold": 0.5}),
        (["a,b", "c"], ["", ""], {"kind": "multilabel"}),
    ],
)
def test_a_split_with_only_a_placeholder_is_unlabelled(tmp_path, train, test, feature):
    expected = convert(tmp_path, train, **feature).spec.features["y"]
    manifest = convert(tmp_path, train, test, **feature)
    assert (manifest.spec.features["y"], manifest.splits["test"].features) == (expected, ["n"])
    assert [row["n"] for row in support.loaded_rows(tmp_path / "shards", "test")] == list(
        range(len(test))
    )
    assert "y: unlabelled" in summary(manifest)


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (["neg", "pos"], [0, 1], "holds '0', '1', but training has 'neg', 'pos'"),
        ([0, 1], [0, -1], "row 2: .*-1, which marks a missing label"),
        (["neg", "pos"], ["neg", "psitive"], "row 2: .*the classes are 'neg', 'pos'"),
        (["a", "b", "c"], ["a", ""], "row 2: .*is empty"),
        (["0", "1", "NULL"], None, "row 3: .*'NULL', which marks a missing label"),
        (["0", "1", "None"], None, "row 3: .*marks a missing label"),
        (["yes", "no", "NA"], None, "row 3: .*marks a missing label"),
    ],
)
def test_a_cell_that_is_no_class_is_named(tmp_path, train, test, message):
    with pytest.raises(UserError, match=message):
        convert(tmp_path, train, test)


@pytest.mark.parametrize(
    ("train", "test", "feature", "classes"),
    [
        (["b", "c", "d"], ["a", "b"], {}, ("b", "c", "d", "a")),
        (["en", "en"], ["tr", "es"], {}, ("en", "es", "tr")),
        ([-1, 1], [-1, -1], {}, ("-1", "1")),
        (["None", "mild"], None, {}, ("None", "mild")),
        (["eng", "nan"], None, {"classes": ["eng", "nan"]}, ("eng", "nan")),
        (["250.0", "250.00", "V4", "38.0"], None, {}, ("250.0", "250.00", "38.0", "V4")),
        (["250.0", "250.00", "038.0"], None, {}, ("038.0", "250.0", "250.00")),
    ],
)
def test_classes_are_trainings_own_and_stay_as_typed(tmp_path, train, test, feature, classes):
    manifest = convert(tmp_path, train, test, **feature)
    assert manifest.spec.features["y"].classes == classes
    for split, cells in (("train", train), ("test", test or [])):
        found = [classes[row["y"][0]] for row in support.stored_rows(tmp_path / "shards", split)]
        assert found == list(map(str, cells))


def test_missing_labels_can_be_skipped(tmp_path):
    manifest = convert(tmp_path, ["0", "NA", "1"], [1, -1, 0], on_error="skip")
    assert (manifest.skipped_rows, manifest.spec.features["y"].classes) == (2, ("0", "1"))
    assert [row["n"] for row in support.stored_rows(tmp_path / "shards", "test")] == [[0], [2]]


@pytest.mark.parametrize(
    ("cells", "classes", "expected"),
    [
        ([[1, 0, 0], [0, 1, 1], [0, 0, 0]], None, [[0], [1, 2], []]),
        (["[1. 0.]", "[0. 1.]"], ["cat", "dog"], [[0], [1]]),
        (["0,1", "1", "2"], None, [[0, 1], [1], [2]]),
        (["0,1", "1"], [0, 1], [[0, 1], [1]]),
        ([[1, 0, 0], [0, 1, 1], [0, 0]], None, "row 3: .*not a 0 or 1 for each of 3"),
        ([[1, 0, 0], [0, 1, 1], [2, 0, 0]], None, "but also .*'2'"),
        ([[1, 0, 0]], ["cat", "dog"], "row 1"),
    ],
)
def test_lists_of_flags_are_told_from_lists_of_classes(tmp_path, cells, classes, expected):
    if isinstance(expected, str):
        with pytest.raises(UserError, match=expected):
            convert(tmp_path, cells, kind="multilabel", classes=classes)
        return
    convert(tmp_path, cells, kind="multilabel", classes=classes)
    assert [row.get("y", []) for row in support.stored_rows(tmp_path / "shards")] == expected


def numbers_in(folder, split, fold=None):
    batches = tfpipe.load(folder / "shards", split, fold=fold, batch_size=999, pad_batches=False)
    return set(next(iter(batches))["n"].numpy().astype(int).tolist())


def test_a_column_gives_the_folds(tmp_path):
    frame = pd.DataFrame({"n": range(8), "kfold": [1, 2, 10, -1] * 2})
    manifest = support.convert(
        tmp_path, frame, {"n": "number"}, spec={"folds": {"column": "kfold"}}
    )
    assert (
        "[2, 2, 2], and 2 that only train\n  folds 0, 1, ... are those of '1', '2', '10'"
        in summary(manifest)
    )
    assert numbers_in(tmp_path, "validation", 2) == {2, 6}
    assert numbers_in(tmp_path, "train", 2) == {0, 1, 3, 4, 5, 7}
    with pytest.raises(UserError, match="row 1: .*`folds` needs a value"):
        support.convert(
            tmp_path,
            frame.shift(),
            {"n": {"kind": "number", "missing": 0}},
            spec={"folds": {"column": "kfold"}},
        )


def test_train_only_rows_are_never_scored_and_never_leak(tmp_path):
    own = pd.DataFrame({"n": range(100), "id": range(100)})
    # Twenty translations of own rows, and thirty rows from elsewhere.
    outside = pd.DataFrame({"n": range(1000, 1050), "id": [*range(20), *[None] * 30]})
    sources, tied = [own, {"frame": outside, "train_only": True}], np.arange(20)
    folds = {"folds": {"count": 2, "group_by": "id"}}
    support.convert(tmp_path, own, {"n": "number"}, spec=folds)
    alone = numbers_in(tmp_path, "validation", 0)
    support.convert(tmp_path, sources, {"n": "number"}, spec=folds)
    assert numbers_in(tmp_path, "validation", 0) == alone
    left_out = {*own.n, *outside.n} - numbers_in(tmp_path, "train", 0)
    assert left_out == alone | {n + 1000 for n in tied if n in alone}

    holdout = {"holdout": {"validation": 0.3, "group_by": "id"}}
    manifest = support.convert(tmp_path, sources, {"n": "number"}, spec=holdout)
    assert (manifest.splits["train"].rows, manifest.splits["validation"].rows) == (120, 30)
    assert numbers_in(tmp_path, "validation") <= set(range(20, 100))
    with pytest.raises(UserError, match="Only 0 of 100 rows can be held out"):
        support.convert(
            tmp_path, [own, {"frame": own, "train_only": True}], {"n": "number"}, spec=holdout
        )
