"""What can be learnt. A task owns its head, its loss, its metrics and its output columns."""

from collections.abc import Iterable, Sequence

import numpy as np

from tfpipe.plumbing import runtime

runtime.start_keras()

from tfpipe.features.base import Feature  # noqa: E402
from tfpipe.plumbing.errors import UserError  # noqa: E402
from tfpipe.tasks.base import Task  # noqa: E402
from tfpipe.tasks.label import LabelTask  # noqa: E402
from tfpipe.tasks.multilabel import MultilabelTask  # noqa: E402
from tfpipe.tasks.regression import RegressionTask  # noqa: E402

TASKS: tuple[type[Task], ...] = (LabelTask, MultilabelTask, RegressionTask)


def task_for(feature: Feature) -> Task:
    for task in TASKS:
        if feature.kind in task.kinds:
            return task(feature)
    kinds = ", ".join(kind for task in TASKS for kind in task.kinds)
    raise UserError(f"{feature.name!r} is of kind {feature.kind}. A target is one of: {kinds}.")


def with_places(tasks: Iterable[Task]) -> list[tuple[Task, slice]]:
    """A model's outputs are those of its tasks side by side."""
    placed, start = [], 0
    for task in tasks:
        placed.append((task, slice(start, start := start + task.width)))
    return placed


def predictions(tasks: Sequence[Task], outputs: np.ndarray) -> np.ndarray:
    return np.hstack([task.predictions(outputs[:, place]) for task, place in with_places(tasks)])


def outputs_for(tasks: Sequence[Task], found: np.ndarray) -> np.ndarray:
    """The inverse of `predictions`."""
    return np.hstack([task.outputs_for(found[:, place]) for task, place in with_places(tasks)])
