"""Which rows a run has trained on, through all its stages, and how many of them a split holds."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tfpipe.errors import UserError
from tfpipe.features import keys as row_keys
from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.shards.manifest import keys_file
from tfpipe.spec import Spec

CANNOT_TELL = "the run or the shards are of format 1, which kept no record of rows"

# Honest splits share a few rows, and an edit of the data moves a few. More is a real share.
_TOLERATED_SHARE, _TOLERATED_ROWS = 0.02, 2


@dataclass(frozen=True, kw_only=True)
class Stage:
    """What one training read. A stage of which nothing is known has only the defaults."""

    data: str = ""
    """The shards' digest."""
    split: str = ""
    fold: int | None = None
    """The one that it left out."""
    sources: list[str] | None = None
    has_keys: bool = False


@dataclass(frozen=True)
class Overlap:
    is_learnt: np.ndarray | None
    """By `row_id`. None if that cannot be told."""
    problem: str | None
    """Why a score on these rows would flatter. It continues "The run ..."."""

    def refuse(self, run: str, advice: str) -> None:
        """`run` is the subject of the message."""
        if self.problem:
            raise UserError(f"{run} {self.problem}, so a score would flatter. {advice}")


@dataclass(frozen=True)
class Learnt:
    stages: tuple[Stage, ...]
    keys: np.ndarray
    """Of the rows' inputs: sorted, and each once."""
    chance: float
    """The share of fresh rows that equal a learnt one, as short texts and small numbers do."""

    @classmethod
    def nothing(cls, *stages: Stage) -> Self:
        return cls(stages, np.zeros(0, np.uint64), 0.0)

    def after(self, selection: Selection, fold: int | None, inputs: list[Feature]) -> Self:
        """What is learnt once a further stage has trained on `selection`."""
        keys = _keys_of(selection, inputs)
        stage = Stage(
            data=selection.manifest.digest(),
            split=selection.name,
            fold=fold,
            sources=sources_of(selection.manifest.spec, selection.name),
            has_keys=keys is not None,
        )
        if keys is None:
            return type(self)((*self.stages, stage), self.keys, self.chance)
        if fold is not None:
            keys = keys[selection.cells[selection.index_columns("cell")[0]]]
        distinct, counts = np.unique(keys, return_counts=True)
        # Good and Turing's estimate: a new row repeats an old one as often as the old ones do.
        repeats = counts[(counts > 1) & ~row_keys.is_distinctive(distinct)].sum() / len(keys)
        distinct = distinct[distinct != row_keys.EMPTY]
        merged = np.union1d(self.keys, distinct) if len(self.keys) else distinct
        return type(self)((*self.stages, stage), merged, max(self.chance, float(repeats)))

    def overlap(self, selection: Selection, inputs: list[Feature], name: str) -> Overlap:
        """`name` is what a message calls the selection."""
        manifest, keys = selection.manifest, _keys_of(selection, inputs)
        digest, sources = manifest.digest(), sources_of(manifest.spec, selection.name)
        (cells,) = selection.index_columns("cell")
        folds, is_scored = np.array(selection.split.cell_folds)[cells], selection.cells[cells]
        was_read = np.zeros(len(cells), bool)
        for stage in self.stages:
            if (stage.data, stage.split) == (digest, selection.name):
                was_read |= folds != stage.fold
        is_learnt = was_read if keys is None else was_read | self._holds(keys)
        blind = [
            s for s in self.stages if s.data != digest and not (s.has_keys and keys is not None)
        ]

        rows, found = int(is_scored.sum()), int(is_learnt[is_scored].sum())
        # Between the parts of one source, copies are where the spec has put them.
        is_as_carved = all((s.data, s.sources) == (digest, sources) for s in self.stages)
        problem = None
        if was_read[is_scored].any():
            problem = f"has trained on {name}"
        elif found > self._tolerated(rows) and not (is_as_carved and _is_carved(selection)):
            problem = f"has trained on {found:,} of the {rows:,} rows of {name}, or on copies"
        elif any(stage.sources == sources for stage in blind):
            problem = (
                f"has trained on the files of {name}, but on which rows is unknown ({CANNOT_TELL})"
            )
        return Overlap(None if blind else is_learnt, problem)

    def _holds(self, keys: np.ndarray) -> np.ndarray:
        if not len(self.keys):
            return np.zeros(len(keys), bool)
        return self.keys[np.searchsorted(self.keys, keys) % len(self.keys)] == keys

    def _tolerated(self, rows: int) -> float:
        by_chance = rows * self.chance + 3 * math.sqrt(rows * self.chance * (1 - self.chance))
        return by_chance + max(rows * _TOLERATED_SHARE, min(_TOLERATED_ROWS, rows / 10))


def describe(split: str, fold: int | None) -> str:
    if fold is None:
        return f"the split {split!r}"
    return f"fold {fold}" if split == "validation" else f"the folds other than {fold}"


def sources_of(spec: Spec, split: str) -> list[str]:
    """The files and folders that a split's rows come from."""
    sources: Any = spec.splits.get(split) or spec.splits["train"]
    return [name for source in sources for name in (*source.files, *source.folder)]


def _is_carved(selection: Selection) -> bool:
    return selection.name == "train" or selection.name not in selection.manifest.spec.splits


def _keys_of(selection: Selection, inputs: list[Feature]) -> np.ndarray | None:
    """By `row_id`: of the text and pictures that a model reads, or else of its numbers."""
    manifest = selection.manifest
    for role in ("content", "numbers"):
        names = sorted(feature.name for feature in inputs if feature.role == role)
        files = [keys_file(manifest.spec, selection.name, name) for name in names]
        if files and all(map(manifest.file, files)):
            return row_keys.joint([np.frombuffer(selection.shards.read(f), "<u8") for f in files])
    return None
