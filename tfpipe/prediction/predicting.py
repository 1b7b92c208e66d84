"""`tfpipe predict`: predictions for every input row, in input order.

Rows are predicted in whatever order is fastest, and put back in order in files on disk.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe import backends
from tfpipe.backends.base import Backend
from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import Data, Names, Runs, RunWeights, checked
from tfpipe.plumbing.errors import UserError, check_choice, plain_disk_errors
from tfpipe.plumbing.memory import releasing_memory
from tfpipe.plumbing.scratch import scratch_folder
from tfpipe.prediction import ensembles, scoring
from tfpipe.prediction.destination import Destination
from tfpipe.prediction.inputs import Inputs
from tfpipe.prediction.passed import folds_of, passed_values, read_gaps
from tfpipe.prediction.passing import Pass
from tfpipe.prediction.table import Scores, Table, score_columns
from tfpipe.prediction.viewing import Viewing
from tfpipe.runs.run import Run
from tfpipe.tasks import predictions
from tfpipe.tasks.base import Column, Task

_FOLD = "fold"


@releasing_memory
def predict_to_frame(
    runs: Runs, data: Data, output: storage.PathLike | None, **options: Any
) -> Any:
    with _predict(runs, data, output, **options) as table:
        return table.frame()


def predict_to_file(runs: Runs, data: Data, output: storage.PathLike, **options: Any) -> int:
    """Without holding the result in memory. Returns the number of rows."""
    with _predict(runs, data, output, **options) as table:
        return len(table)


@checked
@contextmanager
def _predict(
    runs: Runs,
    data: Data,
    output: storage.PathLike | None,
    *,
    split: str | None = None,
    columns: Names = None,
    out_of_fold: bool = False,
    run_weights: RunWeights = None,
    tta: Names = None,
    embeddings: bool = False,
    data_dir: storage.PathLike | None = None,
    strategy: str = "auto",
    precision: str = "auto",
) -> Iterator[Table]:
    opened = ensembles.open_runs(runs)
    first, viewing = opened[0], Viewing.of(opened, tta, embeddings)
    names = [columns] if isinstance(columns, str) else columns or []
    wanted = [name for each in names for name in each.split(",")]
    scored = score_columns(first.tasks)
    inputs = Inputs(data, split, data_dir, [name for name in wanted if name not in scored])
    destination = None if output is None else Destination(output)
    near = destination.nearby if destination else None
    with plain_disk_errors(near or "the temporary folder"), scratch_folder(near) as scratch:
        backend = backends.choose("auto", strategy, precision, [inputs.shards_path(scratch)])
        if out_of_fold:
            selections = ensembles.held_out_folds(opened, inputs.shards)
        else:
            selections = inputs.select_for_all(opened, scratch)
        selection, parts = selections[0], ensembles.parts_of(selections, out_of_fold)
        shares, is_sum = ensembles.shares_of(run_weights, parts), len({*parts}) < len(parts)
        if embeddings and is_sum:
            raise UserError(ensembles.EMBEDDINGS_DIFFER)
        passed = _passed_through(selection, scored)
        present = [task for task in first.tasks if task.name in selection.split.features]
        true = [name for task in present for name in task.truth_columns() or [f"{task.name}/true"]]
        own = [_FOLD] * bool(out_of_fold and _FOLD not in passed and _FOLD not in scored)
        _check_columns(wanted, [*passed, *own, *scored, *true], selection)
        strings = [name for name, each in passed.items() if each.role == "name"]
        shown = wanted or list(dict.fromkeys([*strings, *own, *scored, *true * bool(out_of_fold)]))
        if destination:
            destination.check(inputs, first, shown)

        # True values that the index lacks are read beside the outputs, and stored after them.
        read = [task for task in present if {*task.truth_columns()} & {*shown} - {*passed}]
        stored = [name for task in read for name in task.truth_columns()]
        scored |= {name: Column(first.width + n) for n, name in enumerate(stored)}
        with open(os.path.join(scratch, "scores"), "w+b") as file:
            kept, scores = set(shown), None
            for run, rows, share in zip(opened, selections, shares, strict=True):
                for row_ids, found in _found(run, rows, backend, viewing, read) if share else ():
                    if not scores:  # Only now is the embeddings' width known.
                        start = first.width + len(stored)
                        more = {
                            f"embedding:{n - start}": Column(n)
                            for n in range(start, found.shape[1])
                        }
                        chosen = {name: scored[name] for name in scored if name in kept} | more
                        scores, shown = (
                            Scores(file, selection.split.rows, chosen, is_sum),
                            [*shown, *more],
                        )
                    scores.add(row_ids, found * share)
            assert scores
            texts = {
                name: passed_values(selection, feature, os.path.join(scratch, f"strings-{number}"))
                for number, (name, feature) in enumerate(passed.items())
                if name in kept
            }
            gaps = [
                gap | {"strings": {name: gap["strings"].get(passed[name].name) for name in texts}}
                for gap in read_gaps(selection)
            ]
            table = Table(
                scores,
                texts | {n: folds_of(selection) for n in own if n in kept},
                gaps,
                shown,
                dict.fromkeys(own, pa.int64()),
            )
            if destination and backend.is_chief:
                destination.write(table, scratch)
            _note_rows_left_out(selection, len(gaps))
            yield table


def _check_columns(wanted: list[str], known: list[str], selection: Selection) -> None:
    names = dict.fromkeys(known)
    for name in wanted:
        if name not in names and name in selection.split.features:
            raise UserError(f"The shards do not hold {name!r} as written. Give it `keep: true`.")
        check_choice("column", name, names)


def _passed_through(selection: Selection, scored: dict[str, Column]) -> dict[str, Feature]:
    """By column name: strings, and labels. One that has the name of a score gets `/true`."""
    features = [selection.manifest.spec.features[name] for name in selection.split.features]
    passed: dict[str, Feature] = {}
    for each in sorted(features, key=lambda each: each.role != "name"):
        name = getattr(each, "shown_as", None) or each.name
        if each.role == "name" or each.kind == "label":
            passed.setdefault(f"{name}/true" if name in scored else name, each)
    return passed


def _found(
    run: Run, selection: Selection, backend: Backend, viewing: Viewing, true: list[Task]
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Row ids; and predictions, true values and embeddings side by side."""
    readers = scoring.truth_readers(true, selection)
    outputs = Pass.of_finished(
        run, backend, selection, scoring.truth_keys(readers, selection), viewing
    )
    with selection.shards.explaining_failures():
        for block, rows in outputs:
            truths = (read(rows) for read in readers.values())
            yield (
                rows["row_id"],
                np.hstack([predictions(run.tasks, block), *truths, block[:, run.width :]]),
            )


def _note_rows_left_out(selection: Selection, gaps: int) -> None:
    if gaps:
        print(f"Rows that were skipped or empty have no prediction: {gaps:,}.", file=sys.stderr)
    if selection.manifest.skipped_rows and not selection.split.stamp:
        print(
            "Shards of format 1 do not place their skipped rows, so any such rows are missing. "
            "Convert again for a row for each row of the source.",
            file=sys.stderr,
        )
