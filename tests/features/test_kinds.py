import numpy as np
import pandas as pd
import pytest
import support

from tfpipe import UserError


def convert(folder, values, **feature):
    manifest = support.convert(folder, pd.DataFrame({"x": values}), {"x": feature})
    return manifest.spec.features["x"], [
        row.get("x", []) for row in support.stored_rows(folder / "shards")
    ]


@pytest.mark.parametrize(
    ("values", "options", "classes", "numbers"),
    [
        (["10", "9", "9.0", "True"], {}, ("1", "9", "10"), [2, 1, 1, 0]),
        (["no", " NA", "en"], {}, ("NA", "en", "no"), [2, 0, 1]),
        (["é", "e\u0301"], {}, ("é",), [0, 0]),
        (["007", "7"], {}, ("007", "7"), [0, 1]),
        (["false", "half", "true"], {}, ("false", "half", "true"), [0, 1, 2]),
        (["Spam", "ham", "SPAM"], {"classes": ["spam", "ham"]}, ("spam", "ham"), [0, 1, 0]),
        (["A", "a"], {"classes": ["a", "A"]}, ("a", "A"), [1, 0]),
        (["0.7", "0,69", "1"], {"threshold": 0.7}, ("0", "1"), [1, 0, 1]),
    ],
)
def test_label_classes(tmp_path, values, options, classes, numbers):
    feature, stored = convert(tmp_path, values, kind="label", **options)
    assert (feature.classes, stored) == (classes, [[n] for n in numbers])


@pytest.mark.parametrize(
    ("values", "feature", "message"),
    [
        (["0", "yes"], {"kind": "label", "classes": [0, 1]}, "row 2.*'yes'.*classes are '0', '1'"),
        ([1, np.nan], {"kind": "label"}, "row 2.*is empty"),
        (["Spam", "spam"], {"kind": "label"}, "only in letter case"),
        (["spam.", "spam"], {"kind": "label"}, "or a full stop"),
        ([0.0, 0.4, 1.0], {"kind": "label"}, "threshold"),
        (["a", "a,z"], {"kind": "multilabel", "classes": ["a"]}, "row 2.*'z'"),
        ([1.5], {"kind": "number", "dtype": "int64"}, "not a whole number"),
        ([2**31], {"kind": "number", "dtype": "int32"}, "fits int32"),
        ([1e39], {"kind": "number"}, "too large"),
        (["1", "NA"], {"kind": "number"}, "row 2.*`missing`"),
        ([[1, 2], [3]], {"kind": "array", "shape": [2]}, "row 2.*needs 2 values"),
    ],
)
def test_a_value_is_never_changed_to_fit(tmp_path, values, feature, message):
    with pytest.raises(UserError, match=message):
        convert(tmp_path, values, **feature)


@pytest.mark.parametrize(
    "values", [["b, a", "", "b"], ["['b', 'a']", "[]", "['b']"], [["b", "a"], [], ["b"]]]
)
def test_multilabel_lists(tmp_path, values):
    feature, stored = convert(tmp_path, values, kind="multilabel")
    assert (feature.classes, stored) == (("a", "b"), [[0, 1], [], [1]])


def test_large_integers_stay_exact(tmp_path):
    values = [2**63 - 1, -(2**53) - 1, 3]
    for given in (values, list(map(str, values))):
        assert convert(tmp_path, given, kind="number", dtype="int64")[1] == [[n] for n in values]


def test_every_kind_loads_with_the_values_it_was_given(tmp_path):
    frame = pd.DataFrame(
        {
            "ids": [[5, 1, 6, 1, 1], [7, 8, 9, 10, 11, 12]],
            "grid": ["[[1, 2], [3, 4]]", None],
            "a": [1, 0],
            "b": [True, True],
            "first": ["ab", "abcdef"],
            "second": ["c", "gh"],
        }
    )
    features = {
        "ids": {"kind": "tokens", "pad_id": 1, "max_length": 4},
        "grid": {"kind": "array", "shape": [2, 2], "dtype": "int32", "missing": -9},
        "marks": {"kind": "multilabel", "columns": ["a", "b"]},
        "point": {"kind": "array", "columns": ["a", "b"]},
        "pair": {**support.CHARACTERS, "columns": ["first", "second"], "max_length": 8},
    }
    support.convert(tmp_path, frame, features)
    one, two = support.loaded_rows(tmp_path / "shards")
    assert [row["ids"]["input_ids"].tolist() for row in (one, two)] == [[5, 1, 6], [7, 8, 9, 10]]
    assert [row["grid"].tolist() for row in (one, two)] == [[[1, 2], [3, 4]], [[-9, -9]] * 2]
    assert [row["grid/present"] for row in (one, two)] == [True, False]
    assert two["marks"].tolist() == two["point"].tolist() == [0, 1]
    assert two["pair"]["input_ids"].tolist() == [1, 100, 101, 102, 2, 106, 107, 2]
    assert two["pair"]["token_type_ids"].tolist() == [0] * 5 + [1] * 3
