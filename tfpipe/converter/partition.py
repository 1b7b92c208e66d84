"""Holdouts and folds: which part each row of the training split goes to."""

import numpy as np

from tfpipe.converter.encoding import scramble
from tfpipe.errors import UserError
from tfpipe.spec import Folds, Holdout


def combine(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """Numbers the combinations of values that occur, in sorted order."""
    codes = np.zeros(rows, np.int64)
    for values in columns:
        codes = codes * (int(values.max()) + 1) + values
        if codes.max() > 4 * rows:
            codes = np.unique(codes, return_inverse=True)[1]
        else:
            codes = (np.cumsum(np.bincount(codes) > 0) - 1)[codes]
    return codes


def _positions(strata: np.ndarray, groups: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Lays each stratum's groups along 0 to 1 in random order, each as long as its rows.

    Returns each row's group's midpoint and stratum. A group of mixed rows counts as its rarest.
    """
    rarity = np.argsort(np.argsort(np.bincount(strata), kind="stable"))
    sizes = np.bincount(groups)
    stratum = np.full(len(sizes), len(rarity) - 1)
    np.minimum.at(stratum, groups, rarity[strata])
    order = np.lexsort((scramble(np.arange(1, len(sizes) + 1), seed), stratum))
    totals = np.bincount(stratum, sizes, len(rarity))
    before = (np.cumsum(totals) - totals)[stratum[order]]
    middles = np.empty(len(sizes))
    middles[order] = (np.cumsum(sizes[order]) - sizes[order] / 2 - before) / totals[stratum[order]]
    return middles[groups], stratum[groups]


def hold_out(holdout: Holdout, strata: np.ndarray, groups: np.ndarray) -> dict[str, np.ndarray]:
    """The rows of `train` and of each carved split."""
    # Each use of the hash has its own seed, or held-out rows would be the first ones stored.
    middles, _ = _positions(strata, groups, 3 * holdout.seed + 1001)
    names = [*holdout.shares, "train"]
    parts = np.searchsorted(np.cumsum(list(holdout.shares.values())), middles, side="right")
    rows = {name: np.flatnonzero(parts == number) for number, name in enumerate(names)}
    for name in names:
        if not len(rows[name]):
            raise UserError(
                f"`holdout` leaves the split {name!r} empty: {len(groups):,} rows in "
                f"{groups.max() + 1:,} groups and {strata.max() + 1:,} strata are too few."
            )
    return {"train": rows.pop("train"), **rows}


def assign_folds(folds: Folds, strata: np.ndarray, groups: np.ndarray) -> np.ndarray:
    middles, stratum = _positions(strata, groups, 3 * folds.seed + 1002)
    # Turned by the stratum, so that small strata do not all land in the same folds.
    assigned = ((middles * folds.count).astype(np.int64) + stratum) % folds.count
    if not np.bincount(assigned, minlength=folds.count).all():
        raise UserError(
            f"`folds` leaves a fold empty: {groups.max() + 1:,} groups in "
            f"{strata.max() + 1:,} strata are too few for {folds.count} folds."
        )
    return assigned
