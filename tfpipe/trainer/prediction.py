"""`tfpipe predict`: probabilities for every input row, in input order.

Rows are predicted in whatever order is fastest, and put back in order in files on disk.
"""

import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from tfpipe import storage
from tfpipe.errors import UserError, check_choice
from tfpipe.loader.reading import reporting_damage
from tfpipe.loader.selection import Selection
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer import metrics
from tfpipe.trainer.evaluation import load_network
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor
from tfpipe.trainer.run import Run
from tfpipe.trainer.table import Strings, Table, score_columns
from tfpipe.trainer.unlabelled import Unlabelled

Runs = storage.PathLike | Sequence[storage.PathLike]


@reporting_damage()
def predict(runs: Runs, data: Any, output: storage.PathLike | None = None, **options: Any) -> Any:
    """A DataFrame with a row for each row of `data`, also written to `output` if given.

    `data` is shards, a table, a DataFrame or a folder of pictures. `options` are `split`,
    `columns`, `out_of_fold`, `data_dir`, `strategy` and `precision`, as for the command.
    """
    with _predicting(runs, data, output, **options) as table:
        if output is not None:
            table.write(storage.absolute(output))
        return pd.concat(table.blocks(), ignore_index=True)


@reporting_damage()
def predict_to_file(runs: Runs, data: Any, output: storage.PathLike, **options: Any) -> int:
    """As `predict`, without holding the result in memory. Returns the number of rows."""
    with _predicting(runs, data, output, **options) as table:
        table.write(storage.absolute(output))
        return len(table.scores)


@contextmanager
def _predicting(
    runs: Runs,
    data: Any,
    output: storage.PathLike | None,
    *,
    split: str | None = None,
    columns: str | Sequence[str] | None = None,
    out_of_fold: bool = False,
    data_dir: storage.PathLike | None = None,
    strategy: str = "auto",
    precision: str = "auto",
) -> Iterator[Table]:
    opened = [Run.open(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    first = opened[0]
    for run in opened:
        if run.task != first.task:
            raise UserError(f"{run.folder} and {first.folder} predict different classes.")
    names = [columns] if isinstance(columns, str) else columns or []
    wanted = [name for each in names for name in each.split(",")]
    score_names = list(score_columns(first, np.zeros((0, len(first.task.classes)))))
    unlabelled = Unlabelled(data, split, data_dir, [n for n in wanted if n not in score_names])
    target = "" if output is None else storage.absolute(output)
    if target and (target == unlabelled.path or storage.is_folder(target)):
        raise UserError(f"{target} is the input or a folder. Give a new file for the predictions.")
    if out_of_fold:
        _check_folds(opened, unlabelled)

    # Beside the output, since the system's temporary folder is often small or held in memory.
    near = os.path.dirname(target) if os.path.isdir(os.path.dirname(target)) else None
    with tempfile.TemporaryDirectory(prefix=".tfpipe-", dir=near) as scratch:
        hardware = hardwares.choose(strategy, precision, [unlabelled.shards_path(scratch)])
        selections = [unlabelled.select(run, scratch, out_of_fold) for run in opened]
        features = selections[0].manifest.spec.features
        strings = [name for name in features if features[name].kind == "string"]
        strings = [name for name in strings if name not in score_names]
        for name in wanted:
            check_choice("column", name, [*strings, *score_names])
        shown = wanted or [*strings, *score_names]
        yield Table(
            first,
            _average(opened, selections, hardware, os.path.join(scratch, "scores")),
            {
                name: Strings(selections[0], name, os.path.join(scratch, f"strings-{number}"))
                for number, name in enumerate(strings)
                if name in shown
            },
            shown,
            hardware.is_chief,
        )


def _check_folds(runs: list[Run], unlabelled: Unlabelled) -> None:
    folds = runs[0].spec.folds
    if not (unlabelled.is_shards and folds) or {run.config["fold"] for run in runs} != set(
        range(folds.count)
    ):
        raise UserError(
            "Out-of-fold prediction takes the shards, and a run for each of their folds."
        )
    if {run.data for run in runs} != {Selection.open(unlabelled.path, "train").manifest.digest()}:
        raise UserError("Out-of-fold prediction takes the very shards that the runs trained on.")


def _average(runs: list[Run], selections: list[Selection], hardware: Hardware, path: str) -> Any:
    shape = (selections[0].split.rows, len(runs[0].task.classes))
    scores = np.memmap(path, np.float32, "w+", shape=shape)
    for run, selection in zip(runs, selections, strict=True):
        sharers = sum(np.array_equal(selection.cells, other.cells) for other in selections)
        network = load_network(run, selection, hardware)
        for logits, kept in Predictor(network, hardware, selection, run.config["inputs"]):
            scores[kept["row_id"]] += (
                metrics.probabilities(logits, run.task.is_multilabel) / sharers
            )
    return scores
