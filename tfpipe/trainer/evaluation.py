"""`tfpipe evaluate`, and the validation inside training."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tfpipe import storage
from tfpipe.errors import UserError, check_choice, listing
from tfpipe.features.classes import Categorical
from tfpipe.features.label import Label
from tfpipe.features.multilabel import Multilabel
from tfpipe.loader.reading import reporting_damage
from tfpipe.loader.selection import Selection
from tfpipe.models.network import Network
from tfpipe.recipe import is_none
from tfpipe.trainer import hardware as hardwares
from tfpipe.trainer import metrics
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.inference import Predictor
from tfpipe.trainer.run import Run


@reporting_damage()
def evaluate(
    run: storage.PathLike,
    shards: storage.PathLike,
    *,
    split: str | None = None,
    by: str | Sequence[str] = (),
    strategy: str = "auto",
    precision: str = "auto",
) -> dict[str, Any]:
    """A run's metrics on a split: by default the split, or fold, that it was validated on.

    `by` names label features; the result's `by` then holds the metrics for each of their classes.
    """
    hardware = hardwares.choose(strategy, precision, [storage.absolute(shards)])
    opened = Run.open(run)
    fold = opened.config["fold"] if split is None else None
    validated_on = opened.config["eval_split"]
    split = split or ("validation" if is_none(validated_on) else validated_on)
    selection = Selection.open(shards, split, fold)
    network = load_network(opened, selection, hardware)
    validator = Validator(opened, network, hardware, selection, [by] if isinstance(by, str) else by)
    thresholds = opened.metrics().get("thresholds") or dict.fromkeys(opened.target.names, 0.5)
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
        self._by = by
        self._numbers = self._class_numbers(selection)
        inputs = run.config["inputs"]
        self.predictor = Predictor(network, hardware, selection, inputs, [run.target.name, *by])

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
        parts = list(self.predictor)
        logits = np.concatenate([logits for logits, _ in parts])
        kept = {name: np.concatenate([each[name] for _, each in parts]) for name in parts[0][1]}
        if not np.isfinite(logits).all():
            raise UserError("The model's outputs are not finite. Look for NaN in the inputs.")
        classes, labels, result = self._target.names, kept[self._target.name], {}
        if isinstance(self._target, Multilabel):
            labels = labels @ (self._numbers[:, None] == np.arange(len(classes)))
            scores = metrics.probabilities(logits, is_multilabel=True)
            thresholds = thresholds or metrics.best_thresholds(labels, scores)
            result["thresholds"] = dict(zip(classes, thresholds, strict=True))
        else:
            labels, thresholds = self._numbers[labels], None

        def score(rows: Any) -> dict[str, Any]:
            return metrics.score(logits[rows], labels[rows], classes, thresholds)

        validation = score(slice(None))
        for name in self._by:
            names = self._features[name].names  # type: ignore[attr-defined]
            groups = {names[n]: score(kept[name] == n) for n in np.unique(kept[name])}
            validation.setdefault("by", {})[name] = groups
        return result | {"validation": validation}
