"""`tfpipe evaluate`: the score of a run, of several runs' average, or across their folds."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tfpipe import backends
from tfpipe.loader.selection import Selection
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import Data, Names, Runs, RunWeights, checked
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.plumbing.memory import releasing_memory
from tfpipe.plumbing.scratch import scratch_folder
from tfpipe.prediction import ensembles, scoring
from tfpipe.prediction.inputs import Inputs
from tfpipe.prediction.passing import Block, Pass
from tfpipe.prediction.scoring import Scoring, Thresholds
from tfpipe.prediction.viewing import Viewing
from tfpipe.recipe import SHARDS, is_none
from tfpipe.runs.learnt import describe
from tfpipe.runs.run import Run
from tfpipe.tasks import outputs_for, predictions

_ROWS_PER_BLOCK = 256
_ADVICE = (
    "Name other rows with --split or --fold, or these to score them all the same. "
    "For the runs of all folds, give --out-of-fold."
)


@checked
@releasing_memory
def evaluate(
    run: Runs,
    shards: Data | None = None,
    *,
    split: str | None = None,
    fold: int | None = None,
    out_of_fold: bool = False,
    by: str | Sequence[str] = (),
    run_weights: RunWeights = None,
    tta: Names = None,
    strategy: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    runs, groups = ensembles.open_runs(run), [by] if isinstance(by, str) else by
    first, is_named = runs[0], split is not None or fold is not None
    if out_of_fold and is_named:
        raise UserError("`out_of_fold` scores all folds. Leave `split` and `fold` out.")
    if shards is None and not storage.exists(shards := first.path(SHARDS)):
        raise UserError(
            f"The run {first.folder} holds no shards of its own. Name the data to score it on."
        )
    data, viewing = Inputs(shards, split, None, []), Viewing.of(runs, tta)
    with scratch_folder(None) as scratch:
        backend = backends.choose("auto", strategy, precision, [data.shards_path(scratch)])
        if out_of_fold:
            selections, name = ensembles.held_out_folds(runs, data.shards), "its fold"
        elif data.shards:
            if not is_named:
                fold, validated_on = first.recipe.fold, first.recipe.eval_split
                split = None if is_none(validated_on) else validated_on
            selections = [Selection.of(data.shards, split or "validation", fold)] * len(runs)
            name = describe(split or "validation", fold)
        else:
            for label in groups:
                check_choice("label feature", label, first.spec.features)
            selections = data.select_for_all(runs, scratch, [*first.recipe.target, *groups])
            name = data.path or "the DataFrame"
        shares = ensembles.shares_of(run_weights, ensembles.parts_of(selections, out_of_fold))
        is_learnt = _learnt_rows(runs, selections, name, refuses=not is_named)
        cells = np.any([each.cells for each in selections], axis=0)
        score = Scoring(first.tasks, replace(selections[0], cells=cells), groups)
        # The first run's labels serve all, except across folds.
        passes = (
            Pass.of_finished(
                each, backend, own, score.keys if out_of_fold or not number else (), viewing
            )
            for number, (each, own) in enumerate(zip(runs, selections, strict=True))
        )
        with selections[0].shards.explaining_failures():
            source = (
                next(passes) if len(runs) == 1 else _average(first, selections[0], passes, shares)
            )
            return score(source, is_learnt, _mean_thresholds(runs, shares))[0]


def _learnt_rows(
    runs: list[Run], selections: list[Selection], name: str, refuses: bool
) -> np.ndarray | None:
    """By `row_id`: whether a run that predicts it has learnt it."""
    found: Any = False
    for run, selection in zip(runs, selections, strict=True):
        run.check_inputs(selection)
        overlap = run.learnt().overlap(selection, name)
        if refuses:
            overlap.refuse(f"The run {run.folder}", _ADVICE)
        if found is None or overlap.is_learnt is None:
            found = None
        else:
            found = found | (overlap.is_learnt & selection.marks_rows())
    return found


def _mean_thresholds(runs: list[Run], shares: np.ndarray) -> Thresholds:
    each = [run.thresholds() for run in runs]
    return {
        task.name: {
            name: float(np.average([own[number].get(name, 0.5) for own in each], weights=shares))
            for name in task.names
        }
        for number, task in enumerate(runs[0].tasks)
        if any(own[number] for own in each)
    }


def _average(
    run: Run, selection: Selection, passes: Iterator[Pass], shares: np.ndarray
) -> Iterable[Block]:
    """Of the predictions for each row, turned back into outputs."""
    rows = selection.split.rows
    if rows * run.width > 2 * scoring.MOST_OUTPUTS_KEPT:
        raise UserError(
            f"Several runs are scored on up to {2 * scoring.MOST_OUTPUTS_KEPT:,} rows × outputs."
        )
    sums, is_scored = np.zeros((rows, run.width)), np.zeros(rows, bool)
    labels: dict[str, np.ndarray] = {}
    for each, share in zip(passes, shares, strict=True):
        for outputs, own in each:
            sums[own["row_id"]] += predictions(run.tasks, outputs) * share
            is_scored[own["row_id"]] = True
            for key, values in own.items():
                if key not in labels:
                    labels[key] = np.zeros((rows, *values.shape[1:]), values.dtype)
                labels[key][own["row_id"]] = values

    def block(row_ids: np.ndarray) -> Block:
        outputs = outputs_for(run.tasks, sums[row_ids])
        return Block(outputs, {key: values[row_ids] for key, values in labels.items()})

    scored = np.flatnonzero(is_scored)
    return list(map(block, np.split(scored, range(_ROWS_PER_BLOCK, len(scored), _ROWS_PER_BLOCK))))
