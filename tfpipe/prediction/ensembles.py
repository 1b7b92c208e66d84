"""Several runs: those that may be averaged, and the folds that they left out."""

import os
import sys
from collections.abc import Sequence

import numpy as np

from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.plumbing.arguments import Runs, RunWeights
from tfpipe.plumbing.errors import UserError, brief
from tfpipe.recipe import split_names
from tfpipe.runs.learnt import CANNOT_TELL, describe
from tfpipe.runs.run import Run

EMBEDDINGS_DIFFER = "Runs have embeddings of their own, which no average would keep. Give one run."


def open_runs(runs: Runs) -> list[Run]:
    opened = [Run.open(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise UserError("`runs` names no run.")
    for run in opened:
        if run.tasks != opened[0].tasks:
            raise UserError(
                f"{run.folder} and {opened[0].folder} predict different classes or targets."
            )
    return opened


def shares_of(weights: RunWeights, parts: Sequence[object]) -> np.ndarray:
    """Each run's share of the average among the runs that predict the same part of the rows."""
    try:
        given = split_names(weights) if isinstance(weights, str) else weights
        values = np.ones(len(parts)) if given is None else np.array(given, float)
    except ValueError:
        values = np.zeros(0)
    if values.shape != (len(parts),) or not ((values >= 0) & (values < np.inf)).all():
        raise UserError(
            f"`run_weights` needs a number of 0 or more for each of the {len(parts)} runs, "
            f"not {brief(weights)}."
        )
    totals = np.array([values[[other == part for other in parts]].sum() for part in parts])
    if not totals.all():
        raise UserError("`run_weights` leaves some rows without any run. Not all may be 0.")
    return values / totals


def parts_of(selections: list[Selection], out_of_fold: bool) -> list[bytes]:
    """The same for runs that predict the same rows."""
    return [each.cells.tobytes() if out_of_fold else b"" for each in selections]


def held_out_folds(runs: list[Run], shards: Shards | None) -> list[Selection]:
    """For each run, the fold that it left out, or that an earlier stage of it did."""
    records = [run.learnt() for run in runs]
    folds = shards and shards.manifest.spec.folds
    held = [next((s for s in each.stages[::-1] if s.fold is not None), None) for each in records]
    stages = [stage for stage in held if stage]
    if not (shards and folds and all(held)) or {s.fold for s in stages} != set(range(folds.count)):
        raise UserError(
            "Out-of-fold prediction takes the shards, and a run for each of their folds."
        )
    if {stage.data for stage in stages} != {shards.manifest.digest()}:
        raise UserError("Out-of-fold prediction takes the very shards that the runs trained on.")
    selections = [Selection.of(shards, "validation", stage.fold) for stage in stages]
    for run, learnt, stage, selection in zip(runs, records, stages, selections, strict=True):
        overlap = learnt.overlap(selection, describe("validation", stage.fold))
        overlap.refuse(f"The run {run.folder}", "Its predictions would not be out of fold.")
        if overlap.is_learnt is None:
            print(f"{run.folder} may have learnt its fold: {CANNOT_TELL}.", file=sys.stderr)
    return selections
