"""What a run shows of itself: messages, a progress bar, TensorBoard logs and a picture."""

import io
import sys
from typing import Any

import tensorflow as tf
from tqdm import tqdm

from tfpipe.errors import brief, listing
from tfpipe.loader.balance import Mix, stratum_names
from tfpipe.spec import Spec
from tfpipe.trainer import files
from tfpipe.trainer.learnt import CANNOT_TELL

SCALARS = ("loss", "accuracy", "auc", "average_precision", "macro_f1")

_CLASSES_SHOWN, _CLASSES_SCORED = 12, 30


def describe_mix(mix: Mix, spec: Spec, target: str) -> str:
    if not mix.features:
        return "Classes come at their natural shares."
    features: list[Any] = [spec.features[name] for name in mix.features]
    drawn = mix.mean_quotas(mix.ramp_epochs)
    lines = [f"Balanced on {listing(mix.features)}: natural share -> drawn share, uses of a row"]
    for number in sorted(mix.counts.argsort()[:_CLASSES_SHOWN]):
        parts = zip(features, mix.strata[number], strict=True)
        name = listing(stratum_names(feature)[stratum] for feature, stratum in parts)
        natural, share = mix.counts[number] / mix.rows, drawn[number] / mix.rows
        lines.append(f"  {name}: {natural:.1%} -> {share:.1%}, {share / natural:.2f} an epoch")
    if len(drawn) > _CLASSES_SHOWN:
        lines.append(f"  and {len(drawn) - _CLASSES_SHOWN:,} commoner classes")
    if others := [name for name in mix.features if name != target]:
        lines.append(
            f"  Probabilities are true within each class of {listing(others)}. If the inputs do "
            "not reveal it, they follow its drawn shares."
        )
    return "\n".join(lines)


def scalars_of(metrics: dict[str, Any]) -> dict[str, float]:
    return {name: metrics[name] for name in SCALARS if metrics[name] is not None}


def one_line(metrics: dict[str, Any]) -> str:
    return ", ".join(f"{name} {value:.4f}" for name, value in scalars_of(metrics).items())


def describe_metrics(metrics: dict[str, Any]) -> str:
    lines = [f"{metrics['rows']:,} rows: {one_line(metrics)}"]
    if (learnt := metrics.get("learnt_rows")) is None:
        lines.append(f"  How many of them the run has trained on is unknown: {CANNOT_TELL}.")
    else:
        lines.append(f"  The run has trained on {learnt:,} of them, counting equal inputs.")
    rates, matrix = metrics["true_rate"], metrics["confusion_matrix"]
    is_square = matrix and len(matrix) <= _CLASSES_SHOWN and isinstance(matrix[0][0], int)
    shown = set(sorted(rates, key=rates.get, reverse=True)[:_CLASSES_SCORED])
    for number, (name, f1) in enumerate(metrics["f1"].items()):
        if name in shown:
            line = f"  {brief(name)}: f1 {f1:.4f}, true rate {rates[name]:.4f}"
            line += f", mean probability {metrics['mean_probability'][name]:.4f}"
            lines.append(f"{line}, predicted as {matrix[number]}" if is_square else line)
    if len(rates) > len(shown):
        lines.append(f"  and {len(rates) - len(shown):,} rarer classes, which the JSON form lists")
    for feature, groups in metrics.get("by", {}).items():
        for name, group in groups.items():
            lines.append(f"{feature} {brief(name)}, {group['rows']:,} rows: {one_line(group)}")
            if group["learnt_rows"]:
                lines[-1] += f"; {group['learnt_rows']:,} trained on"
    return "\n".join(lines)


class Reporter:
    """Does nothing on a worker other than the chief."""

    def __init__(self, logs: str, is_chief: bool, done: int, updates: int) -> None:
        self.logs, self._is_chief = logs, is_chief
        self._writer = (
            tf.summary.create_file_writer(logs) if is_chief else tf.summary.create_noop_writer()
        )
        hidden = None if is_chief else True
        self.bar = tqdm(desc="training", initial=done, total=updates, unit="step", disable=hidden)

    def say(self, message: str) -> None:
        if self._is_chief:
            tqdm.write(message, sys.stderr)

    def log(self, group: str, update: int, values: dict[str, float]) -> None:
        with self._writer.as_default(update):
            for name, value in values.items():
                tf.summary.write(f"{group}/{name}", value, metadata=_SCALAR)

    def close(self) -> None:
        self.bar.close()
        self._writer.close()


_SCALAR = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


def draw_curves(path: str, losses: list[list[float]], history: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot(*zip(*losses, strict=True), label="training, as drawn")
    for name in SCALARS:
        if points := [(epoch["update"], epoch[name]) for epoch in history if name in epoch]:
            axes, label = (left, "validation") if name == "loss" else (right, name)
            axes.plot(*zip(*points, strict=True), marker="o", label=label)
    for axes, title in ((left, "Loss"), (right, "Validation")):
        axes.set(title=title, xlabel="update")
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend()
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=100)
    files.write(path, picture.getvalue())
