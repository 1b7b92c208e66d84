"""The training loop: updates, validation, the best model, checkpoints, and stopping."""

import bisect
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import tensorflow as tf

from tfpipe import limits, locking
from tfpipe.errors import UserError
from tfpipe.models.network import Network
from tfpipe.recipe import Recipe
from tfpipe.trainer import checkpoints, files
from tfpipe.trainer.evaluation import Validator
from tfpipe.trainer.feed import Feed
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.learnt import Learnt
from tfpipe.trainer.optimizer import Schedule
from tfpipe.trainer.reporting import Reporter, one_line, scalars_of
from tfpipe.trainer.run import MODEL, Run
from tfpipe.trainer.step import Stepper

# Updates between reads of the loss, each of which makes the host wait for the devices.
_SYNC_EVERY = {"CPU": 10, "GPU": 50, "TPU": 100}
_MAX_CURVE_POINTS = 2000


@dataclass
class Progress:
    """What a checkpoint holds besides variables."""

    updates: int = 0
    batches: int = 0
    examples: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    losses: list[list[float]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] | None = None
    """The `validation`, `thresholds` and `epoch` of the model that the run folder holds."""


def epoch_ends(feed: Feed, recipe: Recipe) -> list[int]:
    """The number of batches at the end of each epoch, the last perhaps cut short."""
    ends = itertools.accumulate(map(feed.steps_in, itertools.count()))
    if not recipe.steps:
        return list(itertools.islice(ends, recipe.epochs))
    last = recipe.steps * recipe.accumulate
    if last > limits.EPOCHS * feed.steps_in(0):
        raise UserError(f"{recipe.steps:,} `steps` are over {limits.EPOCHS:,} epochs of this data.")
    return [*itertools.takewhile(lambda end: end < last, ends), last]


def _is_multiple(updates: int, every: int | None) -> bool:
    return bool(every and updates % every == 0)


@contextmanager
def _noting_sigterm() -> Iterator[threading.Event]:
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return
    earlier = signal.signal(signal.SIGTERM, lambda *_: asked.set())
    try:
        yield asked
    finally:
        signal.signal(signal.SIGTERM, earlier)


@dataclass
class Loop:
    run: Run
    learnt: Learnt
    recipe: Recipe
    hardware: Hardware
    network: Network
    feed: Feed
    stepper: Stepper
    schedule: Schedule
    ends: list[int]
    validate: Validator | None

    def __call__(self, check_is_held: locking.Check) -> Progress:
        self._check_is_held = check_is_held
        saved = checkpoints.restore(self.run.path("checkpoints"), self.stepper.state)
        self._progress = progress = Progress(**saved or {})
        all_batches, workers = self.hardware.total(progress.batches), self.hardware.total(1)
        if abs(all_batches - workers * progress.batches) > 0.5:
            raise UserError(
                f"The workers see different checkpoints. All must share {self.run.folder}."
            )
        logs, updates = self.run.path("logs"), self.schedule.updates
        self._reporter = Reporter(logs, self.hardware.is_chief, progress.updates, updates)
        if saved:
            self._reporter.say(f"Resuming from update {progress.updates:,} of {updates:,}.")
        try:
            with _noting_sigterm() as self._sigterm:
                self._train()
        finally:
            self._reporter.close()
        if not self.validate:
            self._save_model()
        return progress

    def _train(self) -> None:
        progress, recipe = self._progress, self.recipe
        self._clock = self._checkpointed = time.perf_counter()
        self._is_profiling = False
        batches, shapes = self.feed.iterator(progress.batches), self.feed.shapes(progress.batches)
        epoch = None
        while progress.batches < self.ends[-1] and not self._is_out_of_patience():
            self._profile()
            epoch_before = self._epoch()
            for _ in range(min(recipe.accumulate, self.ends[-1] - progress.batches)):
                if epoch != self._epoch():
                    self.stepper.epoch.assign(epoch := self._epoch())
                self.stepper.train_on_next(batches, next(shapes))
                progress.batches += 1
            if recipe.accumulate > 1:
                self.stepper.flush()
            progress.updates += 1
            self._reporter.bar.update()
            self._after_update(ends_epoch=self._epoch() > epoch_before)
        self._profile(is_over=True)

    def _epoch(self) -> int:
        return bisect.bisect_right(self.ends, self._progress.batches)

    def _after_update(self, ends_epoch: bool) -> None:
        updates, recipe = self._progress.updates, self.recipe
        is_due = _is_multiple(updates, recipe.checkpoint_steps)
        validates = ends_epoch or _is_multiple(updates, recipe.eval_steps)
        syncs = _is_multiple(updates, _SYNC_EVERY[self.hardware.device])
        # Several workers may act on a signal only at the updates where they all meet.
        is_signalled = self._sigterm.is_set() and self.hardware.name != "multi-worker"
        if not (is_due or validates or syncs or is_signalled):
            return
        self._log_totals()
        if validates and self.validate:
            self._note_validation(self.validate(), ends_epoch)
        must_stop = self.hardware.total(self._sigterm.is_set()) > 0
        is_late = time.perf_counter() - self._checkpointed > 60 * recipe.checkpoint_minutes
        if self.hardware.is_chief and (is_due or is_late or must_stop):
            self._check_is_held()
            folder, name = self.run.path("checkpoints"), f"update-{updates}"
            checkpoints.save(folder, self.stepper.state, name, asdict(self._progress))
            self._checkpointed = time.perf_counter()
        if must_stop:
            self.hardware.total(0)  # A worker that left early would take the chief down with it.
            self._reporter.say(f"Stopped after update {updates:,}. The same command resumes.")
            raise SystemExit(128 + signal.SIGTERM)
        self._clock = time.perf_counter()

    def _log_totals(self) -> None:
        progress, totals = self._progress, self.stepper.take_totals()
        seconds = time.perf_counter() - self._clock
        if totals.bad_updates or not (
            math.isfinite(totals.loss) or self.hardware.precision == "float16"
        ):
            raise UserError(
                f"The loss or its gradient stopped being finite by update {progress.updates:,}. "
                "Lower --learning-rate, or look for NaN and infinity in the inputs."
            )
        progress.examples += round(totals.rows)
        progress.seconds += seconds
        progress.waited_seconds += totals.waited_seconds
        loss = totals.loss / totals.rows
        progress.losses.append([progress.updates, loss])
        if len(progress.losses) > _MAX_CURVE_POINTS:
            progress.losses = progress.losses[::2]
        self._reporter.bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        values = {
            "loss": loss,
            "learning_rate": float(self.schedule.rate(progress.updates - 1)),
            "rows_per_second": totals.rows / seconds,
            "padding_share": 1 - totals.tokens / totals.slots if totals.slots else 0.0,
            "input_wait_share": totals.waited_seconds / seconds,
        }
        self._reporter.log("train", progress.updates, values)

    def _note_validation(self, result: dict[str, Any], ends_epoch: bool) -> None:
        progress, scalars = self._progress, scalars_of(result["validation"])
        epoch = self._epoch() + (not ends_epoch)
        progress.history.append(
            {"epoch": epoch, "update": progress.updates, "seconds": progress.seconds, **scalars}
        )
        self._reporter.log("validation", progress.updates, scalars)
        place = f"Epoch {epoch}" + ("" if ends_epoch else f", update {progress.updates:,}")
        self._reporter.say(f"{place}: {one_line(result['validation'])}")
        if progress.best is None or self._merit(result) > self._merit(progress.best):
            progress.best = result | {"epoch": epoch}
            self._save_model()

    def _merit(self, result: dict[str, Any]) -> tuple[float, float]:
        """The loss breaks ties, and stands in for a metric that the rows cannot define."""
        metrics = result["validation"]
        score = 0 if self.recipe.monitor == "loss" else metrics[self.recipe.monitor] or 0
        return score, -metrics["loss"]

    def _is_out_of_patience(self) -> bool:
        best, patience = self._progress.best, self.recipe.patience
        return bool(best and patience and self._epoch() - best["epoch"] >= patience)

    def _save_model(self) -> None:
        if self.hardware.is_chief:
            self._check_is_held()
            with files.writable(self.run.path(MODEL)) as folder:
                self.network.save(folder)

    def _profile(self, is_over: bool = False) -> None:
        first, last = self.recipe.profile_steps or (0, -1)
        wanted = (
            self.hardware.is_chief and first <= self._progress.updates + 1 <= last and not is_over
        )
        if wanted and not self._is_profiling:
            tf.profiler.experimental.start(self._reporter.logs)
        if self._is_profiling and not wanted:
            tf.profiler.experimental.stop()
        self._is_profiling = wanted
