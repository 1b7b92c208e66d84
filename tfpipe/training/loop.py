"""The training loop: updates, validation, the best model, checkpoints, and stopping."""

import bisect
import itertools
import math
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from tfpipe.backends.base import Backend, Stepper
from tfpipe.backends.feed import Feed
from tfpipe.backends.logs import Logs
from tfpipe.models.network import Network
from tfpipe.plumbing import folders, limits, locking
from tfpipe.plumbing.errors import UserError
from tfpipe.prediction.describing import one_line, scalars_of
from tfpipe.recipe import Recipe
from tfpipe.runs import checkpoints
from tfpipe.runs.learnt import Learnt
from tfpipe.runs.run import CHECKPOINTS, MODEL, Run
from tfpipe.training.objective import Objective
from tfpipe.training.optimizer import rate_at
from tfpipe.training.reporting import Callback, Reporter
from tfpipe.training.validation import Validator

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


@dataclass(kw_only=True)
class Loop:
    run: Run
    learnt: Learnt
    backend: Backend
    network: Network
    feed: Feed
    stepper: Stepper
    objective: Objective
    schedule: dict[str, np.ndarray]
    ends: list[int]
    validate: Validator | None
    validates_after: int | None
    """Updates since the last validation, if the recipe gives no `eval_steps`."""

    def __call__(self, check_is_held: locking.Check, callbacks: Sequence[Callback]) -> Progress:
        self._check_is_held, backend = check_is_held, self.backend
        saved = checkpoints.restore(self.run.path(CHECKPOINTS), self.stepper)
        self._progress = progress = Progress(**saved or {})
        if abs(backend.total(progress.batches) - backend.total(1) * progress.batches) > 0.5:
            raise UserError(
                f"The workers see different checkpoints. All must share {self.run.folder}."
            )
        updates, logs = int(self.schedule["updates"]), Logs(self.run.path("logs"), backend)
        self._reporter = Reporter(logs, callbacks, backend.is_chief, progress.updates, updates)
        self._sync_every = 1 if backend.total(len(callbacks)) else _SYNC_EVERY[backend.device]
        if saved:
            self._reporter.say(f"Resuming from update {progress.updates:,} of {updates:,}.")
        with closing(self._reporter), _noting_sigterm() as self._sigterm:
            self._train()
        if not self.validate:
            self.stepper.update_model()
            self._save_model()
        return progress

    def _train(self) -> None:
        progress, recipe = self._progress, self.run.recipe
        self._clock = self._checkpointed = time.perf_counter()
        self.stepper.start(progress.batches)
        first, last = self._profiled
        stage, self._is_stopped = 0, False
        while progress.batches < self.ends[-1] and not (self._is_stopped or self._lacks_patience()):
            self._reporter.logs.profile(first <= progress.updates + 1 <= last)
            epoch_before = self._epoch()
            for _ in range(min(recipe.accumulate, self.ends[-1] - progress.batches)):
                if stage != (stage := min(self._epoch(), self.objective.mix.moving_epochs)):
                    self.stepper.set_facts(self.objective.facts(stage))
                self.stepper.learn()
                progress.batches += 1
            if recipe.accumulate > 1:
                self.stepper.flush()
            progress.updates += 1
            self._reporter.bar.update()
            self._after_update(ends_epoch=self._epoch() > epoch_before)

    @property
    def _profiled(self) -> tuple[int, ...]:
        return self.run.recipe.profile_steps or (0, -1)

    def _epoch(self) -> int:
        return bisect.bisect_right(self.ends, self._progress.batches)

    def _after_update(self, ends_epoch: bool) -> None:
        progress, recipe = self._progress, self.run.recipe
        updates, epoch = progress.updates, self._epoch() + (not ends_epoch)
        is_due = _is_multiple(updates, recipe.checkpoint_steps)
        since = updates - (progress.history[-1]["update"] if progress.history else 0)
        validates = (
            ends_epoch or _is_multiple(updates, recipe.eval_steps) or since == self.validates_after
        )
        # Several workers may act on a signal only at the updates where they all meet.
        is_signalled = self._sigterm.is_set() and not self.backend.has_other_workers
        first, last = self._profiled
        syncs = _is_multiple(updates, self._sync_every) or updates in (first - 1, last)
        if not (is_due or validates or is_signalled or syncs):
            return
        self._log_totals(epoch)
        if self.validate and (validates or self._is_stopped):
            self._note_validation(self.validate, epoch, ends_epoch)
        must_stop = self.backend.total(self._sigterm.is_set()) > 0 and not self._is_stopped
        is_late = time.perf_counter() - self._checkpointed > 60 * recipe.checkpoint_minutes
        if self.backend.is_chief and (is_due or is_late or must_stop) and not self._is_stopped:
            self._check_is_held()
            folder = self.run.path(CHECKPOINTS)
            checkpoints.save(folder, self.stepper, f"update-{updates}", asdict(progress))
            self._checkpointed = time.perf_counter()
        if must_stop:
            self.backend.total(0)  # A worker that left early would take the chief down with it.
            self._reporter.say(f"Stopped after update {updates:,}. The same command resumes.")
            raise SystemExit(128 + signal.SIGTERM)
        self._clock = time.perf_counter()

    def _report(self, stage: str, epoch: int, figures: dict[str, float]) -> None:
        asks_to_stop = self._reporter.report(stage, epoch, self._progress.updates, figures)
        if self._sync_every == 1:
            self._is_stopped |= self.backend.total(asks_to_stop) > 0

    def _log_totals(self, epoch: int) -> None:
        progress, (totals, waited) = self._progress, self.stepper.take_totals()
        seconds = time.perf_counter() - self._clock
        may_overflow = self.backend.precision == "float16" and math.isfinite(totals.weight)
        if may_overflow and progress.batches == self.ends[-1]:
            may_overflow = bool(self.stepper.read("applied"))
        if totals.bad_updates or not (math.isfinite(totals.loss) or may_overflow):
            raise UserError(
                f"The loss or its gradient stopped being finite by update {progress.updates:,}. "
                "Lower --learning-rate, or look for NaN and infinity in the inputs and targets, "
                "and for weights below 0."
            )
        progress.examples += round(totals.rows)
        progress.seconds += seconds
        progress.waited_seconds += waited
        loss = totals.loss / (totals.weight or 1)
        progress.losses.append([progress.updates, loss])
        if len(progress.losses) > _MAX_CURVE_POINTS:
            progress.losses = progress.losses[::2]
        figures = {
            "loss": loss,
            "learning_rate": float(rate_at(self.schedule, progress.updates - 1)),
            "rows_per_second": totals.rows / seconds,
            "padding_share": 1 - totals.tokens / totals.slots if totals.slots else 0.0,
            "input_wait_share": waited / seconds,
        }
        self._report("train", epoch, figures)

    def _note_validation(self, validate: Validator, epoch: int, ends_epoch: bool) -> None:
        self.stepper.update_model()
        progress, result = self._progress, validate()
        scalars = scalars_of(result["validation"])
        progress.history.append(
            {"epoch": epoch, "update": progress.updates, "seconds": progress.seconds, **scalars}
        )
        place = f"Epoch {epoch}" + ("" if ends_epoch else f", update {progress.updates:,}")
        self._reporter.say(f"{place}: {one_line(result['validation'])}")
        if progress.best is None or validate.merit(result) > validate.merit(progress.best):
            progress.best = result | {"epoch": epoch}
            self._save_model()
        self._report("validation", epoch, scalars)

    def _lacks_patience(self) -> bool:
        best, patience = self._progress.best, self.run.recipe.patience
        return bool(best and patience and self._epoch() - best["epoch"] >= patience)

    def _save_model(self) -> None:
        if self.backend.is_chief:
            self._check_is_held()
            with folders.writable(self.run.path(MODEL)) as folder:
                self.network.save(folder)
