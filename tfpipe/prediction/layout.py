"""Which columns a table of predictions has, and where each comes from."""

from dataclasses import dataclass
from typing import Self

from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.plumbing.arguments import Names
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.prediction.table import score_columns
from tfpipe.runs.run import Run
from tfpipe.tasks import with_places
from tfpipe.tasks.base import Column, Task

_FOLD = "fold"


def named_scores(run: Run) -> dict[str, Column]:
    """All that can be asked for. Unasked, a label of two classes gives only the second's."""
    each_output = {
        name: Column(place.start + column.first)
        for task, place in with_places(run.tasks)
        for name, column in Task.columns(task).items()
        if task.width == 2
    }
    return score_columns(run.tasks) | each_output


def asked_columns(columns: Names, scored: dict[str, Column]) -> dict[str, str]:
    """New name -> old name. A class may have a = in its own."""
    asked: dict[str, str] = {}
    for each in [columns] if isinstance(columns, str) else columns or []:
        for name in each.split(","):
            new, is_renamed, old = name.partition("=")
            new, old = (new, old) if is_renamed and name not in scored else (name, name)
            if not (new and old) or asked.setdefault(new, old) != old:
                raise UserError(
                    f"`columns` takes NAME or NEW=OLD, with each NEW once, not {name!r}."
                )
    return asked


def passed_through(selection: Selection, scored: dict[str, Column]) -> dict[str, Feature]:
    """By column name: strings, and labels. One that has the name of a score gets `/true`."""
    features = [selection.manifest.spec.features[name] for name in selection.split.features]
    passed: dict[str, Feature] = {}
    for each in sorted(features, key=lambda each: each.role != "name"):
        name = getattr(each, "shown_as", None) or each.name
        if each.role == "name" or each.kind == "label":
            passed.setdefault(f"{name}/true" if name in scored else name, each)
    return passed


@dataclass(frozen=True)
class Layout:
    """All by their new names."""

    names: list[str]
    scores: dict[str, Column]
    passed: dict[str, Feature]
    folds: list[str]
    truths: list[Task]
    """Their true values, which the index lacks, are read beside the outputs and follow them."""

    @classmethod
    def of(cls, run: Run, selection: Selection, asked: dict[str, str], out_of_fold: bool) -> Self:
        scored, usual = named_scores(run), score_columns(run.tasks)
        passed = passed_through(selection, scored)
        present = [task for task in run.tasks if task.name in selection.split.features]
        true = [name for task in present for name in task.truth_columns() or [f"{task.name}/true"]]
        own = [_FOLD] * bool(out_of_fold and _FOLD not in passed and _FOLD not in scored)
        if not asked:
            strings = [name for name, each in passed.items() if each.role == "name"]
            asked = {name: name for name in (*strings, *own, *usual, *true * bool(out_of_fold))}
        scored |= {old: total for old in asked.values() if (total := sum_of(old, scored))}
        known = dict.fromkeys([*passed, *own, *scored, *true])
        for old in asked.values():
            if old not in known and old in selection.split.features:
                raise UserError(f"The shards do not hold {old!r} as written. Give it `keep: true`.")
            check_choice("column", old, known)
        unpassed = {*asked.values()} - {*passed}
        truths = [task for task in present if {*task.truth_columns()} & unpassed]
        stored = [name for task in truths for name in task.truth_columns()]
        scored |= {name: Column(run.width + n) for n, name in enumerate(stored)}
        return cls(
            names=list(asked),
            scores={
                new: scored[old]
                for new, old in asked.items()
                if old in scored and old not in passed
            },
            passed={new: passed[old] for new, old in asked.items() if old in passed},
            folds=[new for new, old in asked.items() if old in own],
            truths=truths,
        )


def sum_of(name: str, scored: dict[str, Column]) -> Column | None:
    """For `A+B`, such as the probability of any of some classes."""
    parts = [scored.get(part) for part in name.split("+")]
    if name in scored or not all(part and not part.classes for part in parts):
        return None
    first, *others = (part.first for part in parts if part)
    return Column(first, plus=tuple(others))
