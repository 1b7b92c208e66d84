"""How many rows each class gives to each epoch. Decided in NumPy, from the manifest alone."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from tfpipe.features.base import Feature
from tfpipe.features.classes import Categorical
from tfpipe.plumbing import limits, ragged
from tfpipe.plumbing.arguments import check_types
from tfpipe.plumbing.errors import UserError, check_choice, check_range, listing
from tfpipe.shards import index
from tfpipe.shards.manifest import Split
from tfpipe.spec.schema import Spec

# Quotas are whole numbers, so they follow a cycle of epochs whose mean is the exact share.
_CYCLE_EPOCHS = 120
_MAX_TABLE_ENTRIES = 1 << 17
_MOST_RAMP_EPOCHS = 1000
_ROUNDING = 1e-9


@dataclass(frozen=True)
class Balance:
    """Which classes to balance, and how far.

    Args:
        by: A label feature, or several, whose combinations are then the classes.
        shares: Weights by class name (a tuple of names for several features), or a list in class
            order. By default all classes weigh the same.
        temperature: Shares follow `count ** (1 / temperature)`: 1 is natural, infinity is even.
        max_repeats: No row comes more often in an epoch; the other classes make up the rest.
        ramp_epochs: Epoch 0 has the natural shares, and this epoch is the first at the target.
        fade_epochs: The other way: epoch 0 is at the target, and this one is the first natural one.
    """

    by: str | Sequence[str]
    shares: Mapping[Any, float] | Sequence[float] | None = None
    _: KW_ONLY
    temperature: float | None = None
    max_repeats: int | None = None
    ramp_epochs: int = 0
    fade_epochs: int = 0

    def __post_init__(self) -> None:
        check_types(Balance, vars(self))
        if not self.features:
            raise UserError("`balance` names no feature.")
        if self.shares is not None and self.temperature is not None:
            raise UserError("Give `shares` or `temperature`, not both.")
        check_range(0.01, math.inf, temperature=self.temperature)
        check_range(1, limits.STEPS, max_repeats=self.max_repeats)
        check_range(
            0, _MOST_RAMP_EPOCHS, ramp_epochs=self.ramp_epochs, fade_epochs=self.fade_epochs
        )
        if self.ramp_epochs and self.fade_epochs:
            raise UserError("Give `ramp_epochs` or `fade_epochs`, not both.")

    @property
    def features(self) -> tuple[str, ...]:
        return (self.by,) if isinstance(self.by, str) else tuple(self.by)


@dataclass(frozen=True)
class Mix:
    """The classes to draw from. Without balancing there is one, which gives each row once."""

    features: tuple[str, ...]
    strata: np.ndarray
    """`[classes, features]`: the class numbers that make up each class. Sorted."""
    counts: np.ndarray
    quotas: np.ndarray
    """`[epochs, classes]`: first those in which shares move, then a cycle for ever."""
    moving_epochs: int
    """Of a ramp or a fade."""
    run_starts: np.ndarray
    """A class is some runs of consecutive index entries. These are listed class by class."""
    run_counts: np.ndarray
    first_runs: np.ndarray
    """Each class's first run, and then the number of runs."""
    class_of_cell: np.ndarray
    """0 for a cell that is not drawn."""

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    @property
    def furthest_quotas(self) -> np.ndarray:
        """From the natural ones: the first epoch's if balancing fades, and else the last's."""
        ends = self.mean_quotas(0), self.mean_quotas(self.moving_epochs)
        return max(ends, key=lambda quotas: np.abs(quotas - self.counts).sum())

    def mean_quotas(self, epoch: int) -> np.ndarray:
        is_moving = epoch < self.moving_epochs
        return self.quotas[epoch] if is_moving else self.quotas[self.moving_epochs :].mean(axis=0)


def make_mix(spec: Spec, split: Split, cells: np.ndarray, balance: Balance | None) -> Mix:
    """`cells` marks the split's cells that may be drawn."""
    cell_counts = np.array(split.cell_counts)
    if balance is None:
        sizes = np.bincount(split.cell_folds, cell_counts).astype(np.int64)
        runs = np.unique(np.array(split.cell_folds)[cells])
        strata, class_of_run = np.zeros((1, 0), int), np.zeros(len(runs), int)
    else:
        for name in balance.features:
            if name in split.features and name not in split.cell_strata:
                raise UserError(
                    f"Only labels, and numbers with `bins`, can be balanced on. If {name!r} is a "
                    "number, give it `bins: 10` in the spec and convert again."
                )
            check_choice("label feature to balance on", name, split.cell_strata)
        sizes, runs = cell_counts, np.flatnonzero(cells)
        table = np.stack([split.cell_strata[name] for name in balance.features], axis=1)
        strata, class_of_run = np.unique(table[runs], axis=0, return_inverse=True)
    counts = np.bincount(class_of_run, sizes[runs]).astype(np.int64)
    starts = ragged.offsets_of(sizes)[runs]
    if balance and split.rare_cells:
        # The same rows in the same order, but lying together.
        is_copied = np.isin(np.arange(len(sizes)), split.rare_cells)
        is_sparse = counts < index.SPARSE_SHARE * counts.sum()
        copies = split.rows + ragged.offsets_of(sizes * is_copied)[runs]
        starts = np.where(is_copied[runs] & is_sparse[class_of_run], copies, starts)
    class_of_cell = np.zeros(len(cells), np.int64)
    if balance:
        class_of_cell[runs] = class_of_run
    by_class = np.argsort(class_of_run, kind="stable")
    return Mix(
        features=balance.features if balance else (),
        strata=strata,
        counts=counts,
        quotas=_quotas(counts, _weights(spec, balance, strata, counts), balance)
        if balance
        else counts[None],
        moving_epochs=(balance.ramp_epochs or balance.fade_epochs) if balance else 0,
        run_starts=starts[by_class],
        run_counts=sizes[runs][by_class],
        first_runs=ragged.offsets_of(np.bincount(class_of_run)),
        class_of_cell=class_of_cell,
    )


def _weights(spec: Spec, balance: Balance, strata: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if balance.shares is None:
        return (counts / counts.max()) ** (1 / (balance.temperature or math.inf))
    features = [spec.features[name] for name in balance.features]
    names = [feature.stratum_names for feature in features]
    if hasattr(balance.shares, "items"):  # A pandas Series too, whose order means nothing.
        given = {_stratum(key, features): share for key, share in balance.shares.items()}
    else:
        if len(balance.shares) != (needed := math.prod(map(len, names))):
            raise UserError(
                f"`shares` lists {len(balance.shares)} classes, but there are {needed}."
            )
        every = itertools.product(*(range(len(each)) for each in names))
        given = dict(zip(every, balance.shares, strict=True))
    keys = list(map(tuple, strata.tolist()))
    if absent := [key for key in keys if key not in given]:
        shown = (",".join(each[n] for each, n in zip(names, key, strict=True)) for key in absent)
        raise UserError(f"`shares` leaves out {listing(shown)}. Give 0 to drop a class.")
    weights = np.array([given[key] for key in keys], float)
    if not (weights.min() >= 0 and 0 < weights.sum() < math.inf):
        raise UserError("`shares` must be 0 or more, and above 0 for some class that has rows.")
    return weights


def _stratum(key: Any, features: list[Feature]) -> tuple[int, ...]:
    parts = key if isinstance(key, tuple) else str(key).split(",", len(features) - 1)
    if len(parts) != len(features):
        raise UserError(f"`shares` key {key!r} must name a class of each balanced feature.")
    numbers = []
    for part, feature in zip(map(str, parts), features, strict=True):
        (number,) = feature.number_of([part]) if isinstance(feature, Categorical) else (-1,)
        if number < 0:
            check_choice(f"class of {feature.name!r} in `shares`:", part, feature.stratum_names)
        numbers.append(number if number >= 0 else feature.stratum_names.index(part))
    return tuple(numbers)


def _quotas(counts: np.ndarray, weights: np.ndarray, balance: Balance) -> np.ndarray:
    rows = counts.sum()
    target = _capped(weights, counts * float(balance.max_repeats or rows), rows)
    start, target = (target, counts * 1.0) if balance.fade_epochs else (counts, target)
    epochs = balance.ramp_epochs or balance.fade_epochs
    slowest = np.ceil((counts / np.where(target > 0, target, np.inf)).max())
    # A whole number of the longest turn, so that it comes round on time in every cycle.
    cycle = int(slowest * math.ceil(_CYCLE_EPOCHS / slowest))
    cycle = max(1, min(cycle, _MAX_TABLE_ENTRIES // len(counts)))
    ramp = [_whole(start + (target - start) * epoch / epochs, rows, 1) for epoch in range(epochs)]
    return np.concatenate([*ramp, _whole(target, rows, cycle)])


def _capped(weights: np.ndarray, most: np.ndarray, rows: int) -> np.ndarray:
    """`rows` shared by weight; what a class may not take goes to the others."""
    if most[weights > 0].sum() < rows:
        raise UserError("`max_repeats` is too low to fill an epoch from the classes in `shares`.")
    full = np.zeros(len(weights), bool)
    while True:
        free = np.where(full, 0, weights)
        draws = np.where(full, most, (rows - most[full].sum()) * free / free.sum())
        if not (over := draws > most + _ROUNDING * rows).any():
            return np.minimum(draws, most)
        full |= over


def _whole(draws: np.ndarray, rows: int, epochs: int) -> np.ndarray:
    """Each epoch's quotas: `draws` rounded down, plus one for the classes due soonest."""
    floors = np.floor(draws + _ROUNDING).astype(np.int64)
    fractions = np.maximum(draws - floors, _ROUNDING**2)
    quotas = np.tile(floors, (epochs, 1))
    extras = np.zeros(len(draws))
    for epoch in range(epochs if rows > floors.sum() else 0):
        is_ahead = extras > fractions * (epoch + 1) - _ROUNDING
        due = np.ceil((extras + 1) / fractions - _ROUNDING)
        chosen = np.lexsort((-fractions, due, is_ahead))[: rows - floors.sum()]
        quotas[epoch, chosen] += 1
        extras[chosen] += 1
    return quotas
