"""`tfpipe predict`: probabilities for every input row, in input order.

Rows are predicted in whatever order is fastest, and put back in order in files on disk.
"""

import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tfpipe import storage
from tfpipe.arguments import Data, checked
from tfpipe.errors import UserError, check_choice, plain_disk_errors
from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.scratch import scratch_folder
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer import metrics
from tfpipe.trainer.destination import Destination
from tfpipe.trainer.evaluation import load_network
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor
from tfpipe.trainer.learnt import CANNOT_TELL, describe
from tfpipe.trainer.run import Run
from tfpipe.trainer.table import Scores, Table, passed_values, read_gaps, score_columns
from tfpipe.trainer.unlabelled import Unlabelled

Runs = storage.PathLike | Sequence[storage.PathLike]


@checked
def predict(runs: Runs, data: Data, output: storage.PathLike | None = None, **options: Any) -> Any:
    """A DataFrame with a row for each row of `data`, also written to `output` if given.

    `data` is shards, a table, a DataFrame or a folder of pictures. `options` are `split`,
    `columns`, `out_of_fold`, `data_dir`, `strategy` and `precision`, as for the command.
    """
    with _predict(runs, data, output, **options) as table:
        return table.frame()


def predict_to_file(runs: Runs, data: Data, output: storage.PathLike, **options: Any) -> int:
    """As `predict`, without holding the result in memory. Returns the number of rows."""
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
    columns: str | Sequence[str] | None = None,
    out_of_fold: bool = False,
    data_dir: storage.PathLike | None = None,
    strategy: str = "auto",
    precision: str = "auto",
) -> Iterator[Table]:
    opened = _open_runs(runs)
    first = opened[0]
    names = [columns] if isinstance(columns, str) else columns or []
    wanted = [name for each in names for name in each.split(",")]
    scored = score_columns(first)
    unlabelled = Unlabelled(data, split, data_dir, [n for n in wanted if n not in scored])
    destination = None if output is None else Destination(output)
    near = destination.nearby if destination else None
    with plain_disk_errors(near or "the temporary folder"), scratch_folder(near) as scratch:
        hardware = hardwares.choose(strategy, precision, [unlabelled.shards_path(scratch)])
        if out_of_fold:
            selections = _held_out_folds(opened, unlabelled)
        else:
            selections = [unlabelled.select(run, scratch) for run in opened]
        selection, gaps = selections[0], read_gaps(selections[0])
        if any(each.split.rows != selection.split.rows for each in selections):
            raise UserError("The runs' specs read this table differently. Convert it to shards.")
        passed = _passed_through(selection, scored)
        known = dict.fromkeys([*passed, *scored])
        for name in wanted:
            if name not in known and name in selection.split.features:
                raise UserError(
                    f"The shards do not hold {name!r} as written. Give it `keep: true`."
                )
            check_choice("column", name, known)
        shown = wanted or [*(n for n, each in passed.items() if each.role == "name"), *scored]
        if destination:
            destination.check(unlabelled, first, shown)

        with open(os.path.join(scratch, "scores"), "w+b") as file:
            parts = [each.cells.tobytes() if out_of_fold else b"" for each in selections]
            sharers, kept = Counter(parts), set(shown)
            averaged = len(first.task.classes) if len(sharers) < len(parts) else 0
            columns_kept = {name: scored[name] for name in scored if name in kept}
            scores = Scores(file, selection.split.rows, columns_kept, averaged)
            for run, own, part in zip(opened, selections, parts, strict=True):
                _add_scores(scores, run, own, hardware, 1 / sharers[part])
            texts = {
                name: passed_values(selection, feature, os.path.join(scratch, f"strings-{number}"))
                for number, (name, feature) in enumerate(passed.items())
                if name in kept
            }
            gaps = [
                gap | {"strings": {name: gap["strings"].get(passed[name].name) for name in texts}}
                for gap in gaps
            ]
            table = Table(first.task.classes, scores, texts, gaps, shown)
            if destination and hardware.is_chief:
                with destination.open(scratch) as written:
                    table.write(written)
            _note_rows_left_out(selection, len(gaps))
            yield table


def _passed_through(selection: Selection, scored: dict[str, int]) -> dict[str, Feature]:
    """By column name: strings, and labels. One that has the name of a score gets `/true`."""
    features = [selection.manifest.spec.features[name] for name in selection.split.features]
    passed: dict[str, Feature] = {}
    for each in sorted(features, key=lambda each: each.role != "name"):
        name = getattr(each, "shown_as", None) or each.name
        if each.role == "name" or each.kind == "label":
            passed.setdefault(f"{name}/true" if name in scored else name, each)
    return passed


def _open_runs(runs: Runs) -> list[Run]:
    opened = [Run.open(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise UserError("`runs` names no run.")
    for run in opened:
        if run.task != opened[0].task:
            raise UserError(f"{run.folder} and {opened[0].folder} predict different classes.")
    return opened


def _held_out_folds(runs: list[Run], unlabelled: Unlabelled) -> list[Selection]:
    """For each run, the fold that it left out, or that an earlier stage of it did."""
    shards, records = unlabelled.shards, [run.learnt() for run in runs]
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


def _add_scores(
    scores: Scores, run: Run, selection: Selection, hardware: Hardware, weight: float
) -> None:
    network = load_network(run, selection, hardware)
    with selection.shards.explaining_failures():
        for logits, kept in Predictor(run, network, hardware, selection):
            scores.add(
                kept["row_id"], metrics.probabilities(logits, run.task.is_multilabel) * weight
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
