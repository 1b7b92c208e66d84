"""`tfpipe predict`: predictions for every input row, in input order.

Rows are predicted in whatever order is fastest, and put back in order in files on disk.
"""

import io
import itertools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from tfpipe import backends
from tfpipe.backends.base import Backend
from tfpipe.loader.selection import Selection
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import Data, Names, Runs, RunWeights, checked
from tfpipe.plumbing.errors import UserError, plain_disk_errors
from tfpipe.plumbing.memory import releasing_memory
from tfpipe.plumbing.scratch import scratch_folder
from tfpipe.prediction import ensembles, scoring
from tfpipe.prediction.destination import Destination
from tfpipe.prediction.inputs import Inputs
from tfpipe.prediction.layout import Layout, asked_columns, named_scores, passed_through, sum_of
from tfpipe.prediction.passed import folds_of, passed_values, read_gaps
from tfpipe.prediction.passing import Pass
from tfpipe.prediction.submission import Match, Sample, Submission
from tfpipe.prediction.table import Scores, Table
from tfpipe.prediction.viewing import Viewing
from tfpipe.runs.run import Run
from tfpipe.tasks import predictions
from tfpipe.tasks.base import Column, Task


@releasing_memory
def predict_to_frame(
    runs: Runs, data: Data, output: storage.PathLike | None, **options: Any
) -> Any:
    with _predict(runs, data, output, **options) as table:
        frame = table.frame()
        is_by_row = not isinstance(table, Submission)
        return (
            frame.set_index(data.index) if isinstance(data, pd.DataFrame) and is_by_row else frame
        )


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
    like: storage.PathLike | None = None,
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
    scored, sample = named_scores(first), None if like is None else Sample(like)
    asked = asked_columns(columns, scored)
    if sample and (embeddings or out_of_fold):
        raise UserError(
            "`like` gives the sample's columns and rows. Leave `embeddings` and `out_of_fold` out."
        )
    asked = sample.with_scores(asked, scored) if sample else asked
    extras = [old for old in asked.values() if old not in scored and not sum_of(old, scored)]
    # Of a table's other columns, one that the sample has too may well be a placeholder.
    extras += [name for name in sample.columns[:1] if name not in asked] if sample else []
    inputs = Inputs(data, split, data_dir, extras)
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
        if sample:
            passed = passed_through(selection, scored).items()
            asked = sample.with_ids(asked, [n for n, each in passed if each.role == "name"], scored)
        layout = Layout.of(first, selection, asked, out_of_fold)
        if sample and not layout.scores:
            raise sample.unmatched(sample.columns[-1], scored)
        if embeddings and any(re.fullmatch(r"embedding:\d+", name) for name in layout.names):
            raise UserError("A column has the name of an embedding's. Rename it with `columns`.")
        if destination:
            destination.check(inputs, first, layout.names, sample.path if sample else None)
        table = _without_scores(selection, layout, scratch)
        match = sample and Match.of(sample, table.whole()[0])  # Before the model's minutes.
        with open(os.path.join(scratch, "scores"), "w+b") as file:
            found = (
                (row_ids, values * share)
                for run, rows, share in zip(opened, selections, shares, strict=True)
                if share
                for row_ids, values in _found(run, rows, backend, viewing, layout.truths)
            )
            table = _with_scores(table, layout, first, found, file, is_sum)
            table = Submission(**vars(table), match=match) if match else table
            if destination and backend.is_chief:
                destination.write(table, scratch)
            _note_rows_left_out(selection, 0 if match else len(table.gaps))
            yield table


def _without_scores(selection: Selection, layout: Layout, scratch: str) -> Table:
    texts = {
        name: passed_values(selection, feature, os.path.join(scratch, f"strings-{number}"))
        for number, (name, feature) in enumerate(layout.passed.items())
    }
    gaps = [
        gap | {"strings": {name: gap["strings"].get(layout.passed[name].name) for name in texts}}
        for gap in read_gaps(selection)
    ]
    texts |= {name: folds_of(selection) for name in layout.folds}
    scores = Scores(io.BytesIO(), selection.split.rows, {}, is_sum=False)
    return Table(scores, texts, gaps, list(texts), dict.fromkeys(layout.folds, pa.int64()))


def _with_scores(
    table: Table, layout: Layout, run: Run, found: Iterator[tuple], file: BinaryIO, is_sum: bool
) -> Table:
    first = next(found)  # Only it tells how wide the embeddings are.
    start = run.width + sum(len(task.truth_columns()) for task in layout.truths)
    more = {f"embedding:{n - start}": Column(n) for n in range(start, first[1].shape[1])}
    scores = Scores(file, len(table.scores.is_scored), layout.scores | more, is_sum)
    for row_ids, values in itertools.chain([first], found):
        scores.add(row_ids, values)
    return replace(table, scores=scores, columns=[*layout.names, *more])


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
