"""`tfpipe evaluate`, and the validation inside training."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe import storage
from tfpipe.arguments import Data, checked
from tfpipe.errors import UserError, check_choice, listing
from tfpipe.features.classes import Categorical
from tfpipe.features.label import Label
from tfpipe.features.multilabel import Multilabel
from tfpipe.loader.selection import Selection
from tfpipe.models.network import Network
from tfpipe.recipe import SHARDS, is_none
from tfpipe.scratch import scratch_folder
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer import metrics
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor
from tfpipe.trainer.learnt import Overlap, describe
from tfpipe.trainer.run import Run
from tfpipe.trainer.unlabelled import Unlabelled

# With more logits than this, the model runs again for each pass that the metrics make.
_MOST_LOGITS_KEPT = 1 << 27
_LOGITS_PER_BLOCK = 1 << 22


@checked
def evaluate(
    run: storage.PathLike,
    shards: Data | None = None,
    *,
    split: str | None = None,
    fold: int | None = None,
    by: str | Sequence[str] = (),
    strategy: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """A run's metrics on a split: by default the split, or fold, that it was validated on.

    `shards` may also be a table, a DataFrame or a folder, and by default are the run's own.
    Rows that it has learnt a real share of are scored only if `split` or `fold` names them.
    `by` names label features; the result's `by` then holds the metrics for each of their classes.
    """
    opened, groups = Run.open(run), [by] if isinstance(by, str) else by
    if shards is None and not storage.exists(shards := opened.path(SHARDS)):
        raise UserError(f"The run {run} holds no shards of its own. Name the data to score it on.")
    data, is_named = Unlabelled(shards, split, None, []), split is not None or fold is not None
    with scratch_folder(None) as scratch:
        hardware = hardwares.choose(strategy, precision, [data.shards_path(scratch)])
        if data.shards:
            if not is_named:
                fold, validated_on = opened.config["fold"], opened.config["eval_split"]
                split = None if is_none(validated_on) else validated_on
            selection = Selection.of(data.shards, split or "validation", fold)
            name = describe(split or "validation", fold)
        else:
            for label in groups:
                check_choice("label feature", label, opened.spec.features)
            selection = data.select(opened, scratch, [opened.target.name, *groups])
            name = data.path or "the DataFrame"
        opened.check_inputs(selection)
        overlap = opened.learnt().overlap(selection, name)
        if not is_named:
            advice = "Name other rows with --split or --fold, or these to score them all the same."
            overlap.refuse(f"The run {run}", advice)
        network = load_network(opened, selection, hardware)
        validator = Validator(opened, network, hardware, selection, overlap, groups)
        thresholds = opened.metrics().get("thresholds") or dict.fromkeys(opened.target.names, 0.5)
        with selection.shards.explaining_failures():
            return validator(list(thresholds.values()))["validation"]


def load_network(run: Run, selection: Selection, hardware: Hardware) -> Network:
    with hardware.strategy.scope():
        network = run.network(selection)
    network.configure(hardware.precision, hardware.compiles)
    return network


class Validator:
    def __init__(
        self,
        run: Run,
        network: Network,
        hardware: Hardware,
        selection: Selection,
        overlap: Overlap,
        by: Sequence[str] = (),
    ) -> None:
        self._target, self._features = run.target, selection.manifest.spec.features
        present = [self._features[name] for name in selection.split.features]
        if not any(f.name == run.target.name and f.kind == run.target.kind for f in present):
            raise UserError(
                f"The split {selection.name!r} has no {run.target.kind} {run.target.name!r} to "
                "score against. Choose another split."
            )
        for name in by:
            check_choice("label feature", name, [f.name for f in present if isinstance(f, Label)])
        strata = selection.split.cell_strata
        self._by = {name: np.unique(np.array(strata[name])[selection.cells]) for name in by}
        self.overlap, self._rows = overlap, selection.rows
        self._numbers = self._class_numbers(selection)
        self.predictor = Predictor(run, network, hardware, selection, [run.target.name, *by])

    def _class_numbers(self, selection: Selection) -> np.ndarray:
        """The run's number for each of the shards' classes, which another conversion may shift."""
        theirs = self._features[self._target.name]
        assert isinstance(theirs, Categorical)
        numbers = np.array(self._target.number_of(list(theirs.names)))
        occurs = np.array(selection.split.class_counts[theirs.name]) > 0
        if unknown := [theirs.names[n] for n in np.flatnonzero(occurs & (numbers < 0))]:
            raise UserError(f"The shards hold classes that the run never saw: {listing(unknown)}.")
        return numbers

    def __call__(self, thresholds: list[float] | None = None) -> dict[str, Any]:
        """`validation`, and for a multilabel target `thresholds`: the best ones, if not given."""
        classes, result = self._target.names, {}
        kept = list(self._blocks()) if self._rows * len(classes) <= _MOST_LOGITS_KEPT else None
        if not isinstance(self._target, Multilabel):
            thresholds = None
        else:
            thresholds = thresholds or metrics.best_thresholds(
                lambda: (block[:2] for block in kept or self._blocks()), len(classes)
            )
            result["thresholds"] = dict(zip(classes, thresholds, strict=True))

        def score(feature: str | None = None, number: int = 0) -> dict[str, Any]:
            """Of all rows, or of those in one class of a `by` feature."""
            row_ids: list[np.ndarray] = []

            def blocks() -> Iterator[tuple[np.ndarray, np.ndarray]]:
                row_ids.clear()
                for logits, labels, others in kept or self._blocks():
                    rows = slice(None) if feature is None else others[feature] == number
                    row_ids.append(others["row_id"][rows])
                    yield logits[rows], labels[rows]

            found, is_learnt = metrics.score(blocks, classes, thresholds), self.overlap.is_learnt
            learnt = None if is_learnt is None else int(is_learnt[np.concatenate(row_ids)].sum())
            return {"rows": found["rows"], "learnt_rows": learnt} | found

        validation = score()
        for name, numbers in self._by.items():
            names = self._features[name].names  # type: ignore[attr-defined]
            validation.setdefault("by", {})[name] = {names[n]: score(name, n) for n in numbers}
        return result | {"validation": validation}

    def _blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]]:
        """Logits, labels in the run's numbers, and `row_id` with the `by` features."""
        parts, size = [], 0
        for part in self.predictor:
            parts.append(part)
            if (size := size + part[0].size) >= _LOGITS_PER_BLOCK:
                yield self._join(parts)
                parts, size = [], 0
        if parts:
            yield self._join(parts)

    def _join(self, parts: list) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
        logits, kept = tf.nest.map_structure(lambda *each: np.concatenate(each), *parts)
        if not np.isfinite(logits).all():
            raise UserError("The model's outputs are not finite. Look for NaN in the inputs.")
        labels, others = kept[self._target.name], {n: kept[n] for n in ("row_id", *self._by)}
        if not isinstance(self._target, Multilabel):
            return logits, self._numbers[labels], others
        flags, (rows, theirs) = np.zeros(logits.shape, bool), np.nonzero(labels)
        flags[rows, self._numbers[theirs]] = True
        return logits, flags, others
