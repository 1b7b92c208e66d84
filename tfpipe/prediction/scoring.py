"""The metrics of every target, from a model's outputs on labelled rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tfpipe.loader.selection import Selection
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.prediction.passing import Block
from tfpipe.tasks import with_places
from tfpipe.tasks.base import Blocks, Task

Thresholds = dict[str, dict[str, float]]
"""By target and class."""

# With more outputs than this, the model runs again for each pass that the metrics make.
MOST_OUTPUTS_KEPT = 1 << 27
_OUTPUTS_PER_BLOCK = 1 << 22


def truth_readers(tasks: Sequence[Task], selection: Selection) -> dict[str, Callable]:
    """For the targets that the selection holds."""
    features, split = selection.manifest.spec.features, selection.split
    return {
        task.name: task.truth_reader(features[task.name], split.class_counts)
        for task in tasks
        if task.name in split.features and features[task.name].kind in task.kinds
    }


def truth_keys(names: Iterable[str], selection: Selection) -> list[str]:
    return [k for name in names for k in selection.manifest.spec.features[name].default_outputs()]


class Scoring:
    def __init__(self, tasks: list[Task], selection: Selection, by: Sequence[str] = ()) -> None:
        """A target other than the first is left out if the selection lacks it."""
        self._tasks, self._selection = tasks, selection
        self._readers = truth_readers(tasks, selection)
        if (first := tasks[0]).name not in self._readers:
            raise UserError(
                f"The split {selection.name!r} has no {first.feature.kind} {first.name!r} to "
                "score against. Choose another split."
            )
        features: dict[str, Any] = selection.manifest.spec.features
        for name in by:
            labels = [n for n in selection.split.features if features[n].kind == "label"]
            check_choice("label feature", name, labels)
        strata = {
            n: np.unique(np.array(selection.split.cell_strata[n])[selection.cells]) for n in by
        }
        # A missing label loads as -1.
        self._groups = {
            name: {
                n if n < len(features[name].names) else -1: features[name].stratum_names[n]
                for n in own
            }
            for name, own in strata.items()
        }
        self.keys = list(dict.fromkeys([*truth_keys(self._readers, selection), *by]))
        """What it needs of the loader's batches."""

    def __call__(
        self, source: Iterable[Block], is_learnt: np.ndarray | None, given: Thresholds | None = None
    ) -> tuple[dict[str, Any], Thresholds]:
        """`source` may be read several times. Without thresholds, it takes the best ones."""
        size = self._selection.rows * sum(task.width for task in self._tasks)
        kept = list(_joined(source)) if size <= MOST_OUTPUTS_KEPT else None
        scores: dict[str, dict] = {}
        thresholds: Thresholds = {}
        for task, place in with_places(self._tasks):
            if task.name in self._readers:
                own = _Target(
                    task, place, self._readers[task.name], lambda: kept or _joined(source)
                )
                if not own.has_rows():
                    continue
                cuts = (
                    task.best_thresholds(own.blocks())
                    if given is None
                    else given.get(task.name, {})
                )
                scores[task.name] = own.score(cuts, is_learnt)
                thresholds |= {task.name: cuts} if cuts else {}
                for name, groups in self._groups.items():
                    scores[task.name].setdefault("by", {})[name] = {
                        shown: own.score(cuts, is_learnt, (name, number))
                        for number, shown in groups.items()
                        if own.has_rows((name, number))
                    }
        if (first := self._tasks[0].name) not in scores:
            raise UserError(
                f"No row of the split {self._selection.name!r} has a value for {first!r}."
            )
        return scores[first] | ({"targets": scores} if len(self._tasks) > 1 else {}), thresholds


Group = tuple[str, int] | None
"""A label feature and one of its classes."""


class _Target:
    def __init__(
        self, task: Task, place: slice, read: Callable, source: Callable[[], Iterable[Block]]
    ) -> None:
        self._task, self._place, self._read, self._source = task, place, read, source
        self._row_ids: list[np.ndarray] = []

    def blocks(self, group: Group = None) -> Blocks:
        """Of the rows that have a true value."""

        def each() -> Iterator[tuple[np.ndarray, np.ndarray]]:
            self._row_ids.clear()
            for outputs, rows in self._source():
                is_kept = ~np.isnan(truth := self._read(rows)).all(axis=1)
                is_kept &= not group or rows[group[0]] == group[1]
                if is_kept.any():
                    self._row_ids.append(rows["row_id"][is_kept])
                    yield outputs[is_kept, self._place], truth[is_kept]

        return each

    def has_rows(self, group: Group = None) -> bool:
        return any(True for _ in self.blocks(group)())

    def score(
        self, cuts: dict[str, float], is_learnt: np.ndarray | None, group: Group = None
    ) -> dict:
        found = self._task.score(self.blocks(group), cuts)
        learnt = None if is_learnt is None else int(is_learnt[np.concatenate(self._row_ids)].sum())
        return {"rows": found["rows"], "learnt_rows": learnt} | found


def _joined(source: Iterable[Block]) -> Iterator[Block]:
    parts: list[Block] = []
    size = 0
    for part in source:
        parts.append(part)
        if (size := size + part.outputs.size) >= _OUTPUTS_PER_BLOCK:
            yield join(parts)
            parts, size = [], 0
    if parts:
        yield join(parts)


def join(parts: list[Block]) -> Block:
    outputs = np.concatenate([part.outputs for part in parts])
    if not np.isfinite(outputs).all():
        raise UserError("The model's outputs are not finite. Look for NaN in the inputs.")
    rows = {key: np.concatenate([part.rows[key] for part in parts]) for key in parts[0].rows}
    return Block(outputs, rows)
