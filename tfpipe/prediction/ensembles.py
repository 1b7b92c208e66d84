"""Several runs: those that may be averaged, and the folds that they left out."""

import os
import sys

import numpy as np

from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.plumbing.arguments import Runs
from tfpipe.plumbing.errors import UserError
from tfpipe.runs.learnt import CANNOT_TELL, describe
from tfpipe.runs.run import Run
from tfpipe.tasks import with_places
from tfpipe.tasks.base import Task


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


def predictions(tasks: list[Task], outputs: np.ndarray) -> np.ndarray:
    parts = [task.predictions(outputs[:, place]) for task, place in with_places(tasks)]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)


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
