"""Which rows a run has trained on, through all its stages, and how many of them a split holds."""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from tfpipe.features import keys as row_keys
from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import keys_file
from tfpipe.spec.schema import Spec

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
    features: tuple[str, ...]
    """The inputs by which rows are known."""
    keys: np.ndarray
    """Sorted, and each once. Here an odd key is one that no other row would have by chance."""
    chance: float
    """The share of fresh rows that have one of the even keys, as short texts do."""

    @classmethod
    def nothing(cls, *stages: Stage) -> Self:
        return cls(stages, (), np.zeros(0, np.uint64), 0.0)

    def after(self, selection: Selection, fold: int | None, inputs: list[Feature]) -> Self:
        """What is learnt once a further stage has trained on `selection`."""
        features = self.features or _identifying(selection, inputs)
        keys = _keys_of(selection, features)
        stage = Stage(
            data=selection.manifest.digest(),
            split=selection.name,
            fold=fold,
            sources=sources_of(selection.manifest.spec, selection.name),
            has_keys=keys is not None,
        )
        if keys is None:
            return replace(self, stages=(*self.stages, stage))
        if fold is not None:
            keys = keys[selection.marks_rows()]
        distinct, counts = np.unique(keys[keys != row_keys.EMPTY], return_counts=True)
        is_rare = row_keys.is_rare(distinct, counts, len(keys))
        # Good and Turing's estimate: a new row repeats an old one as often as the old ones do.
        repeats = counts[(counts > 1) & ~is_rare].sum() / len(keys)
        distinct = row_keys.marked(distinct, is_rare)
        merged = np.union1d(self.keys, distinct) if len(self.keys) else distinct
        return type(self)((*self.stages, stage), features, merged, max(self.chance, float(repeats)))

    def overlap(self, selection: Selection, name: str) -> Overlap:
        """`name` is what a message calls the selection."""
        manifest, keys = selection.manifest, _keys_of(selection, self.features)
        digest, sources = manifest.digest(), sources_of(manifest.spec, selection.name)
        (cells,) = selection.index_columns("cell")
        marks, is_scored = np.array(selection.split.cell_folds)[cells], selection.cells[cells]
        was_read, folds = np.zeros(len(cells), bool), manifest.spec.folds
        for stage in self.stages:
            if (stage.data, stage.split) == (digest, selection.name):
                was_read |= stage.fold is None or not folds or folds.in_training(marks, stage.fold)
        is_copy, is_alike = (was_read | self._holds(keys, is_rare) for is_rare in (True, False))
        blind = [s for s in self.stages if s.data != digest and (keys is None or not s.has_keys)]

        rows, found = int(is_scored.sum()), int((is_copy | is_alike)[is_scored].sum())
        excess = found - min(is_alike[is_scored].sum(), self._by_chance(rows))
        is_real_share = excess > max(rows * _TOLERATED_SHARE, min(_TOLERATED_ROWS, rows / 10))
        # Between the parts of one source, copies are where the spec has put them.
        is_as_carved = all((s.data, s.sources) == (digest, sources) for s in self.stages)
        problem = None
        if was_read[is_scored].any():
            problem = f"has trained on {name}"
        elif is_real_share and not (is_as_carved and _is_carved(selection)):
            problem = f"has trained on {found:,} of the {rows:,} rows of {name}, or on copies"
        elif any({*(stage.sources or ())} & {*sources} for stage in blind):
            problem = (
                f"has trained on the files of {name}, but on which rows is unknown ({CANNOT_TELL})"
            )
        return Overlap(None if blind else is_copy | is_alike, problem)

    def _holds(self, keys: np.ndarray | None, is_rare: bool) -> np.ndarray | bool:
        if keys is None or not len(self.keys):
            return False
        keys = row_keys.marked(keys, np.array(is_rare))
        return self.keys[np.searchsorted(self.keys, keys) % len(self.keys)] == keys

    def _by_chance(self, rows: int) -> float:
        return rows * self.chance + 3 * math.sqrt(rows * self.chance * (1 - self.chance))


def describe(split: str, fold: int | None) -> str:
    if fold is None:
        return f"the split {split!r}"
    return f"fold {fold}" if split == "validation" else f"the folds other than {fold}"


def sources_of(spec: Spec, split: str) -> list[str]:
    """The names of the files and folders that a split's rows come from."""
    sources: Any = spec.splits.get(split) or spec.splits["train"]
    paths = (path for source in sources for path in (*source.files, *source.folder))
    return [posixpath.basename(posixpath.normpath(path)) for path in paths]


def _is_carved(selection: Selection) -> bool:
    spec = selection.manifest.spec
    if selection.name == "train":
        return not (spec.folds and spec.folds.column and not spec.folds.split_copies)
    return selection.name not in spec.splits


def _identifying(selection: Selection, inputs: list[Feature]) -> tuple[str, ...]:
    """The text and pictures that a model reads or, if those are mere categories, all its inputs."""
    keys = {
        each.name: own for each in inputs if (own := _keys_of(selection, [each.name])) is not None
    }
    contents = [each.name for each in inputs if each.role == "content" and each.name in keys]
    numbers = [own for name, own in keys.items() if name not in contents]
    chosen = row_keys.telling([keys[name] for name in contents], numbers)
    return tuple([contents[number] for number in chosen] or keys)


def _keys_of(selection: Selection, features: Sequence[str]) -> np.ndarray | None:
    """By `row_id`."""
    manifest = selection.manifest
    files = [keys_file(manifest.spec, selection.name, name) for name in features]
    if not (files and all(map(manifest.file, files))):
        return None
    return row_keys.joint([np.frombuffer(selection.shards.read(name), "<u8") for name in files])
