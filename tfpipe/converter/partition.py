"""Holdouts and folds: which part each row of the training split goes to.

Each group gets a place from 0 to 1 by the hash of its key, so an edit elsewhere leaves it be.
Each stratum's groups are then eased towards even spacing, and the line is cut into stretches that
hold the rows asked for.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tfpipe.converter.grouping import Groups
from tfpipe.features import keys as row_keys
from tfpipe.features.classes import as_number, is_gap
from tfpipe.features.label import Label
from tfpipe.plumbing import hashing, limits
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.spec.schema import Folds, Holdout

# A part may miss its size by this share before groups are passed over or swapped.
_SLACK = 0.019
_MOST_SWAPS = 8
# Even strata cost stability. Dropping `_EDIT` of the rows may move this share of the others on
# their account: less for folds that a holdout's own moves disturb, and a few rows in any case.
_EDIT, _MOVES, _MOVES_BELOW_A_HOLDOUT, _MOVES_ROWS = 0.01, 0.006, 0.003, 5


class Strata(NamedTuple):
    """Of one label feature."""

    of_row: np.ndarray
    keys: np.ndarray
    """A hash of each class's name, which stays when other classes come and go."""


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


def hold_out(
    holdout: Holdout, labels: list[Strata], groups: Groups, only_trains: np.ndarray
) -> dict[str, np.ndarray]:
    """The rows of `train` and of each carved split. A group with a row that only trains stays."""
    is_free = (np.bincount(groups.of_row, only_trains) == 0)[groups.of_row]
    total = np.count_nonzero(~only_trains)
    if only_trains.any() and is_free.sum() <= sum(holdout.shares.values()) * total:
        raise UserError(
            f"Only {is_free.sum():,} of {total:,} rows can be held out: the others share a group, "
            "text or picture with `train_only` rows. Use `folds`, which leave those out together."
        )
    labels, groups = _among(labels, groups, is_free)
    sizes, count = np.bincount(groups.of_row), len(holdout.shares)
    if len(sizes) <= count:
        raise _too_few("holdout", groups, count + 1)
    cuts = np.cumsum(list(holdout.shares.values())) * total / sizes.sum()
    order = _line_up(labels, groups, 3 * holdout.seed + 1001, cuts, _MOVES)
    parts = np.full(len(sizes), count)
    for number, share in enumerate(holdout.shares.values()):
        wanted = share * total
        taken = _fill(sizes[order], wanted, _SLACK * wanted, spare=count - number)
        parts[order[taken]], order = number, order[~taken]
    names = [*holdout.shares, "train"]
    by_row = np.full(len(is_free), count)
    by_row[is_free] = parts[groups.of_row]
    rows = {name: np.flatnonzero(by_row == n) for n, name in enumerate(names)}
    return {"train": rows.pop("train"), **rows}


def assign_folds(
    folds: Folds,
    labels: list[Strata],
    groups: Groups,
    only_trains: np.ndarray,
    follows_holdout: bool,
) -> np.ndarray:
    """Each row's fold, or -1."""
    labels, groups = _among(labels, groups, ~only_trains)
    sizes, left = np.bincount(groups.of_row), folds.count
    if len(sizes) < left:
        raise _too_few("folds", groups, left)
    moves = _MOVES_BELOW_A_HOLDOUT if follows_holdout else _MOVES
    order = _line_up(labels, groups, 3 * folds.seed + 1002, np.arange(1, left) / left, moves)
    parts = np.empty(len(sizes), np.int64)
    # A group that is larger than a fold is a fold by itself.
    while left > 1 and sizes[order].max() > sizes[order].sum() / left:
        left, largest = left - 1, sizes[order].argmax()
        parts[order[largest]], order = left, np.delete(order, largest)
    fair = sizes[order].sum() / left
    for number in range(left - 1):
        wanted = sizes[order].sum() / (left - number)
        taken = _fill(sizes[order], wanted, _SLACK * fair - abs(wanted - fair), left - number - 1)
        parts[order[taken]], order = number, order[~taken]
    parts[order] = left - 1
    assigned = np.full(len(only_trains), -1)
    assigned[~only_trains] = parts[groups.of_row]
    return assigned


def given_folds(folds: Folds, cells: list[str]) -> tuple[Folds, np.ndarray]:
    """The folds that a column's distinct cells name, sorted, and each cell's fold or -1."""
    named = [cell for cell in cells if as_number(cell) not in ("", "-1")]
    if gaps := list(filter(is_gap, named)):
        raise UserError(
            f"The `folds` column holds {listing(gaps)}. Use -1 for rows that only train."
        )
    label = Label(name=folds.column or "", columns=("",))
    names = label.with_classes(named).names if named else ()
    if not 2 <= len(names) <= limits.FOLDS or folds.count not in (0, len(names)):
        expected = folds.count or f"2 to {limits.FOLDS:,}"
        raise UserError(f"The `folds` column names {len(names):,} folds, not {expected}.")
    numbers = np.array(replace(label, classes=names).number_of(cells))
    return replace(folds, count=len(names), names=names), numbers


def marks(folds: Folds, assigned: np.ndarray, groups: Groups) -> np.ndarray:
    """As `Folds.in_training` reads them."""
    of_group = np.full(len(groups.keys), -1)
    np.maximum.at(of_group, groups.of_row, assigned)
    tied = of_group[groups.of_row]
    return np.where(assigned >= 0, assigned, folds.count + np.where(tied < 0, folds.count, tied))


def _among(labels: list[Strata], groups: Groups, kept: np.ndarray) -> tuple[list[Strata], Groups]:
    if kept.all():
        return labels, groups
    present, of_row = np.unique(groups.of_row[kept], return_inverse=True)
    return [Strata(each.of_row[kept], each.keys) for each in labels], Groups(
        of_row, groups.keys[present]
    )


def _too_few(option: str, groups: Groups, parts: int) -> UserError:
    return UserError(
        f"`{option}` needs {parts:,} parts, but the {len(groups.of_row):,} rows form only "
        f"{len(groups.keys):,} groups. Rows stay together if they share a `group_by` value or, "
        "unless `split_copies` is set, a text or picture."
    )


def _line_up(
    labels: list[Strata], groups: Groups, seed: int, cuts: np.ndarray, moves: float
) -> np.ndarray:
    """The groups in the order of their places."""
    places = hashing.scramble(groups.keys, seed) / 2.0**64
    sizes = np.bincount(groups.of_row)
    allowance = max(moves * sizes.sum(), _MOVES_ROWS)
    # The first label again by itself, so that it is even however small the others cut its strata.
    levels = [(labels, 0.6), (labels[:1], 0.5)] if len(labels) > 1 else [(labels, 1)]
    for columns, share in levels if labels else []:
        strata, keys = _group_strata(columns, groups)
        even = _even_places(places, sizes, strata, hashing.scramble(keys, seed) / 2.0**64)
        firmness = _firmness(np.bincount(strata, sizes), cuts, share * allowance)
        places += firmness[strata] * (even - places)
    return np.argsort(places)


def _group_strata(labels: list[Strata], groups: Groups) -> tuple[np.ndarray, np.ndarray]:
    """Each group's stratum, and each stratum's key. Mixed groups go by their rarest rows."""
    strata = combine([each.of_row for each in labels], len(groups.of_row))
    counts = np.bincount(strata)
    example = np.empty(len(counts), np.int64)
    example[strata] = np.arange(len(strata))
    keys = row_keys.joint([each.keys[each.of_row[example]] for each in labels])
    # Coarse, so that an edit seldom changes which of two strata is the rarer.
    by_rarity = np.argsort(np.floor(np.log(counts / len(strata))), kind="stable")
    ranks, rarest = np.argsort(by_rarity)[strata], np.full(len(groups.keys), len(counts))
    np.minimum.at(rarest, groups.of_row, ranks)
    is_mixed = np.bincount(groups.of_row, ranks != rarest[groups.of_row]) > 0
    return 2 * rarest + is_mixed, np.repeat(keys[by_rarity], 2)


def _even_places(
    places: np.ndarray, sizes: np.ndarray, strata: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """Each stratum's groups, evenly spaced. Its offset decides which way its shares are rounded.

    Two rows with the offset 0.1 get 0.05 and 0.55, so a 10% holdout takes one; with 0.6, none.
    """
    order = np.argsort(strata + places / 2)
    totals, own = np.bincount(strata, sizes), strata[order]
    ends = np.cumsum(sizes[order]) - (np.cumsum(totals) - totals)[own]
    even = np.empty(len(places))
    even[order] = (ends - sizes[order] * (1 - offsets[own])) / totals[own]
    return even


def _firmness(rows: np.ndarray, cuts: np.ndarray, allowance: float) -> np.ndarray:
    """How much of the way to even each stratum goes, given its rows: all of it, as a rule.

    A row dropped from an even stratum pushes another over the cut c with the chance 2c(1 - c);
    many such pushes partly cancel. If all strata's exceed the allowance, they share it equally.
    """
    spread, dropped = cuts * (1 - cuts), np.maximum(rows, 1) * _EDIT
    moves = np.minimum(2 * spread.sum() * dropped, 0.8 * np.sqrt(spread).sum() * np.sqrt(dropped))
    ascending = np.sort(moves)
    unspent = allowance - (np.cumsum(ascending) - ascending)
    return np.minimum(1, np.max(unspent / np.arange(len(rows), 0, -1)) / moves)


def _fill(sizes: np.ndarray, wanted: float, slack: float, spare: int) -> np.ndarray:
    """Marks groups, from the first on, that hold `wanted` rows: at least one, and `spare` stay."""
    taken, slack = np.zeros(len(sizes), bool), max(slack, 0.5)
    fitting, lacking = np.arange(len(sizes) - spare), wanted
    while len(fitting := fitting[sizes[fitting] <= lacking + slack]):
        ends = np.cumsum(sizes[fitting])
        # A group is taken if most of it is wanted, and the rest is within the slack.
        count = max(1, int(np.sum(ends - np.minimum(sizes[fitting] / 2, slack) <= lacking)))
        taken[fitting[:count]], fitting = True, fitting[count:]
        if (lacking := lacking - ends[count - 1]) <= slack:
            break
    if not taken.any():
        taken[sizes.argmin()] = True
    for _ in range(_MOST_SWAPS):
        if not _swap(sizes, taken, wanted - sizes[taken].sum(), slack):
            break
    return taken


def _swap(sizes: np.ndarray, taken: np.ndarray, lacking: float, slack: float) -> bool:
    """Exchanges the two groups that best make up what is lacking, if any do."""
    if abs(lacking) <= slack:
        return False
    inside, outside = np.flatnonzero(taken)[::-1], np.flatnonzero(~taken)
    # Of groups of one size, the nearest to the cut.
    inside, outside = (each[np.unique(sizes[each], True)[1]] for each in (inside, outside))
    misses = np.abs(lacking + sizes[inside][:, None] - sizes[outside])
    if misses.min() >= abs(lacking):
        return False
    apart = np.where(misses <= max(slack, misses.min()), np.abs(outside - inside[:, None]), np.inf)
    leaving, joining = np.unravel_index(apart.argmin(), apart.shape)
    taken[inside[leaving]], taken[outside[joining]] = False, True
    return True
