"""What a run shows of itself: messages, a progress bar, TensorBoard logs and a picture."""

import io
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from tfpipe.backends.logs import Logs
from tfpipe.loader.balance import Mix
from tfpipe.plumbing import folders
from tfpipe.plumbing.errors import listing
from tfpipe.prediction.describing import SCALARS
from tfpipe.runs.run import Run
from tfpipe.spec.schema import Spec

Callback = Callable[[dict[str, Any]], Any]
"""Gets `stage`, `epoch`, `update` and figures. It may return True to end the run there."""

_CLASSES_SHOWN = 12


def describe_mix(mix: Mix, spec: Spec, targets: Sequence[str]) -> str:
    if not mix.features:
        return "Classes come at their natural shares."
    features = [spec.features[name] for name in mix.features]
    drawn = mix.furthest_quotas
    lines = [f"Balanced on {listing(mix.features)}: natural share -> drawn share, uses of a row"]
    for number in sorted(mix.counts.argsort()[:_CLASSES_SHOWN]):
        parts = zip(features, mix.strata[number], strict=True)
        name = listing(feature.stratum_names[stratum] for feature, stratum in parts)
        natural, share = mix.counts[number] / mix.rows, drawn[number] / mix.rows
        lines.append(f"  {name}: {natural:.1%} -> {share:.1%}, {share / natural:.2f} an epoch")
    if len(drawn) > _CLASSES_SHOWN:
        lines.append(f"  and {len(drawn) - _CLASSES_SHOWN:,} commoner classes")
    if others := [name for name in mix.features if name not in targets]:
        lines.append(
            f"  Balancing {listing(others)} shifts no prediction if the inputs reveal it, as text "
            "does its language. If not, predictions follow its drawn shares."
        )
    return "\n".join(lines)


def describe_kept(run: Run, best: dict[str, Any] | None) -> str:
    which = (
        f"epoch {best['epoch']}, the best by {run.recipe.monitor}" if best else "its last update"
    )
    return f"{run.folder} holds the model of {which}."


class Reporter:
    """Only the chief says or shows anything."""

    def __init__(
        self, logs: Logs, callbacks: Sequence[Callback], is_chief: bool, done: int, updates: int
    ) -> None:
        self.logs, self._callbacks, self._is_chief = logs, callbacks, is_chief
        hidden = None if is_chief else True
        self.bar = tqdm(desc="training", initial=done, total=updates, unit="step", disable=hidden)

    def say(self, message: str) -> None:
        if self._is_chief:
            tqdm.write(message, sys.stderr)

    def report(self, stage: str, epoch: int, update: int, figures: dict[str, float]) -> bool:
        """Whether a callback asks to stop."""
        self.logs.write(update, {f"{stage}/{name}": value for name, value in figures.items()})
        if stage == "train":
            self.bar.set_postfix(loss=f"{figures['loss']:.4f}", refresh=False)
        event = {"stage": stage, "epoch": epoch, "update": update, **figures}
        answers = [callback(dict(event)) for callback in self._callbacks]
        return any(answer is True or answer is np.True_ for answer in answers)

    def close(self) -> None:
        self.bar.close()
        self.logs.close()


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
    folders.write(path, picture.getvalue())
