"""`tfpipe predict`: probabilities for every input row, in input order.

Rows are predicted in whatever order is fastest, and put back in order in files on disk.
"""

import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from tfpipe import ragged, storage
from tfpipe.errors import UserError, check_choice
from tfpipe.loader.reading import reporting_damage
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import load
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer import metrics
from tfpipe.trainer.evaluation import load_network
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor
from tfpipe.trainer.run import Run
from tfpipe.trainer.unlabelled import Unlabelled

Runs = storage.PathLike | Sequence[storage.PathLike]

_CELLS_PER_BLOCK = 1 << 18
_STRINGS_PER_BATCH = 4096
# What a spreadsheet would run. A sign before a plain word or number, as in the id -7fa3, is not.
_FORMULA = re.compile(r"^(?=\s*(=|[+\-@](?![\w.-]*$)))")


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


class _Strings:
    """A string feature's values, on disk and looked up by row."""

    def __init__(self, selection: Selection, name: str, path: str) -> None:
        self._extents = np.memmap(
            f"{path}.extents", np.int64, "w+", shape=(selection.split.rows, 2)
        )
        batches = load(
            selection.folder,
            selection.name,
            batch_size=_STRINGS_PER_BATCH,
            features=name,
            shuffle=False,
            pad_batches=False,
        )
        with open(path, "wb") as file:
            for batch in batches.as_numpy_iterator():
                sizes = np.fromiter(map(len, batch[name]), np.int64)
                starts = file.tell() + ragged.offsets_of(sizes)[:-1]
                self._extents[batch["row_id"]] = np.stack([starts, sizes], axis=1)
                file.write(b"".join(batch[name]))
            file.write(b"\0")  # An empty file cannot be mapped.
        self._data = memoryview(np.memmap(path, np.uint8, "r"))  # type: ignore[arg-type]

    def __getitem__(self, rows: slice) -> list[str]:
        return [
            str(self._data[start : start + size], "utf-8", "backslashreplace")
            for start, size in self._extents[rows].tolist()
        ]


@dataclass(frozen=True)
class _Table:
    run: Run
    scores: np.ndarray
    strings: dict[str, _Strings]
    columns: list[str]
    is_chief: bool

    def blocks(self) -> Iterator[pd.DataFrame]:
        step = 1 + _CELLS_PER_BLOCK // (self.scores.shape[1] + len(self.strings))
        for start in range(0, len(self.scores), step):
            rows = slice(start, start + step)
            cells = {name: values[rows] for name, values in self.strings.items()}
            cells |= _score_columns(self.run, np.array(self.scores[rows]))
            yield pd.DataFrame({name: cells[name] for name in self.columns})

    def write(self, path: str) -> None:
        if not self.is_chief:
            return
        with storage.create(path) as file:
            for number, block in enumerate(self.blocks()):
                for name in block.select_dtypes(exclude="number"):
                    block[name] = [_FORMULA.sub("'", cell) for cell in block[name]]
                header = number == 0 and [_FORMULA.sub("'", name) for name in block]
                # With "\n" alone as the line end, a cell's lone "\r" would go unquoted.
                file.write(block.to_csv(index=False, header=header, lineterminator="\r\n").encode())


def _score_columns(run: Run, scores: np.ndarray) -> dict[str, Any]:
    name, task = run.target.name, run.task
    if len(task.classes) == 2 and not task.is_multilabel:
        return {name: scores[:, 1]}
    columns = {f"{name}:{label}": scores[:, n] for n, label in enumerate(task.classes)}
    if task.is_multilabel:
        return columns
    return {name: np.array(task.classes)[scores.argmax(axis=1)], **columns}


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
) -> Iterator[_Table]:
    opened = [Run.open(run) for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    first = opened[0]
    for run in opened:
        if run.task != first.task:
            raise UserError(f"{run.folder} and {first.folder} predict different classes.")
    names = [columns] if isinstance(columns, str) else columns or []
    wanted = [name for each in names for name in each.split(",")]
    score_names = list(_score_columns(first, np.zeros((0, len(first.task.classes)))))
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
        yield _Table(
            first,
            _average(opened, selections, hardware, os.path.join(scratch, "scores")),
            {
                name: _Strings(selections[0], name, os.path.join(scratch, f"strings-{number}"))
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
