"""Holdouts and folds have the size asked for, keep copies together, and survive an edit."""

import numpy as np
import pandas as pd
import pytest
import support
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from tfpipe import UserError
from tfpipe.converter import grouping

ROWS = 5000
STRATA = [[], ["rare"], ["five"], ["y", "lang"], ["lang", "topic"], ["y", "lang", "topic"]]


def table(seed):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "id": range(ROWS),
            "text": [rng.bytes(8).hex() for _ in range(ROWS)],
            "x": rng.normal(size=ROWS),
            "rare": rng.random(ROWS) < 0.01,
            "five": rng.permutation(ROWS) // 5,
            "patient": rng.integers(0, ROWS // 3, ROWS),
            **{
                name: rng.integers(0, n, ROWS)
                for name, n in (("y", 2), ("lang", 30), ("topic", 40))
            },
        }
    )


def parts(folder, frame, features, **spec):
    """Each id's holdout, or else its fold."""
    labels = {name for part in spec.values() for name in part.get("stratify", [])}
    features = {"id": "string", **features, **dict.fromkeys(labels, "label")}
    manifest = support.convert(folder, frame, features, spec=spec)
    found = {}
    for name, split in manifest.splits.items():
        index = (folder / "shards" / f"{name}.index").read_bytes()
        row_ids, cells = (split.pages.read_column(index, c, split.rows) for c in ("row_id", "cell"))
        ids = [int(row["id"][0]) for row in support.stored_rows(folder / "shards", name)]
        for row_id, cell in zip(row_ids, cells, strict=True):
            found[ids[row_id]] = name if name != "train" else str(split.cell_folds[cell])
    return pd.Series(found)[frame.id]


@pytest.mark.parametrize("seed", range(18))
def test_parts_have_their_size_and_an_edit_moves_few_rows(tmp_path, seed):
    frame, divide = table(seed), {"stratify": STRATA[seed % 6], "seed": seed}
    if seed in (6, 7):
        divide["group_by"] = "patient"
    spec = [
        {"holdout": {"validation": 0.1, **divide}},
        {"folds": {"count": 5, **divide}},
        {"holdout": {"validation": 0.2, **divide}, "folds": {"count": 4, **divide}},
    ][seed // 6]
    features = [{"text": support.CHARACTERS}, {"x": "number"}, {}][seed % 5 % 3]
    before = parts(tmp_path, frame, features, **spec)
    asked = [{"validation": 500, "0": 4500}, 1000, 1000][seed // 6]
    assert (abs(before.value_counts() / pd.Series(asked, before.unique()) - 1) <= 0.02).all()
    assert before.nunique() == [2, 5, 5][seed // 6]

    shuffled = frame.sample(frac=1, random_state=seed)
    assert parts(tmp_path, shuffled, features, **spec)[before.index].equals(before)
    after = parts(tmp_path, shuffled[ROWS // 100 :], features, **spec)
    assert (after != before[after.index]).mean() < 0.01


def test_strata_are_exact_where_that_costs_no_stability(tmp_path):
    frame = table(0)
    found = parts(tmp_path, frame, {}, folds={"count": 5, "stratify": ["rare"]})
    assert np.ptp(found[frame.rare].value_counts()) <= 1
    found = parts(tmp_path, frame, {}, holdout={"validation": 0.2, "stratify": ["five"]})
    assert sorted(frame.five[found == "validation"]) == list(range(1000))


@pytest.mark.parametrize("seed", range(4))
def test_uneven_groups_still_give_the_size_asked_for(tmp_path, seed):
    rng = np.random.default_rng(seed)
    groups = [rng.integers(0, 100, ROWS), np.minimum(rng.zipf(1.1, ROWS) % 10**6, 10**6)][seed % 2]
    frame = table(seed).assign(patient=groups)
    spec = {"holdout": {"validation": 0.2}, "folds": {"count": 4, "group_by": "patient"}}
    found = parts(tmp_path, frame, {}, **spec)
    # The holdout has no `group_by` of its own.
    assert (found.groupby(groups).nunique() == 1).all()
    assert found.value_counts().between(980 - 5, 1020 + 5).all()
    assert 980 <= (found == "validation").sum() <= 1020


def test_a_group_larger_than_a_part_does_not_starve_the_others(tmp_path):
    frame = table(0).assign(patient=np.maximum(np.arange(ROWS), 2499))
    spec = {"holdout": {"validation": 0.1, "group_by": "patient"}, "folds": {"count": 3}}
    sizes = parts(tmp_path, frame, {}, **spec).value_counts()
    assert (sizes["validation"], sorted(sizes)) == (500, [500, 1000, 1000, 2500])


def test_copies_stay_on_one_side_however_they_are_spaced(tmp_path):
    frame = table(0)[:900]
    texts = [f"Some {text}" for text in frame.text[:300]]
    frame["text"] = [*texts, *(t.upper() for t in texts), *(f" {t}\r\n" for t in texts)]
    features = {"text": support.CHARACTERS, "x": "number"}
    spec = {"holdout": {"validation": 0.2}, "folds": {"count": 3}}
    found = parts(tmp_path, frame, features, **spec).to_numpy().reshape(3, -1)
    assert (found == found[0]).all()
    apart = parts(tmp_path, frame, features, holdout={"validation": 0.2, "split_copies": True})
    assert (apart.to_numpy()[:300] != apart.to_numpy()[300:600]).sum() > 50


def test_copies_of_a_picture_stay_on_one_side(tmp_path):
    for number in range(60):
        support.photo(number % 20).save(tmp_path / f"{number}.png")
    frame = pd.DataFrame({"id": range(60), "image": [f"{n}.png" for n in range(60)]})
    found = parts(tmp_path, frame, {"image": "image"}, folds={"count": 4}).to_numpy()
    assert (found.reshape(3, -1) == found[:20]).all()


def test_empty_texts_categories_and_small_numbers_are_no_copies(tmp_path):
    frame = table(0)[:1000]
    frame = frame.assign(text=frame.text.where(frame.y == 0, ""), kind=frame.y.map(str))
    for features in (
        {"text": support.CHARACTERS},
        {"kind": support.CHARACTERS, "x": "number"},
        {"y": "number"},
    ):
        found = parts(tmp_path, frame, features, holdout={"validation": 0.2})
        assert 70 < (found[frame.y == 1] == "validation").sum() < 130
    with pytest.raises(UserError, match="form only 2 groups"):
        parts(tmp_path, frame, {"kind": support.CHARACTERS}, folds={"count": 3})


@pytest.mark.parametrize("seed", range(20))
def test_chains_of_equal_keys_are_scipys_components(seed):
    rng = np.random.default_rng(seed)
    links = rng.integers(0, rng.integers(100, 900), (2, 300)).astype(np.uint64)
    edges = sum((keys[:, None] == keys) & (keys > 0) for keys in links)
    _, expected = connected_components(coo_array(edges))
    found = np.unique(grouping._connect(list(links), 300), return_inverse=True)[1]
    assert found.tolist() == expected.tolist()


def test_a_stock_phrase_does_not_chain_groups_but_copies_of_long_texts_do(tmp_path):
    frame, spec = table(0), {"folds": {"count": 5, "group_by": "author"}}
    frame = frame.assign(author=frame.id % 200, text=frame.text * 2)
    frame.loc[frame.lang == 0, "text"] = "[deleted]"
    frame.loc[[1, 2], "text"] = "The very same long comment, under two names"
    found = parts(tmp_path, frame, {"text": support.CHARACTERS}, **spec)
    assert (found.value_counts().tolist(), found[1]) == ([1000] * 5, found[2])
    frame["text"] = frame.text[frame.id // 2].to_numpy()
    with pytest.raises(UserError, match="chain .* `split_copies: true`"):
        parts(
            tmp_path, frame.assign(author=frame.patient % 200), {"text": support.CHARACTERS}, **spec
        )
