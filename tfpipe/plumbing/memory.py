"""Give memory back after a job, so that many of them in one process do not grow it."""

import functools
import gc
from collections.abc import Callable
from typing import Any, cast


def releasing_memory[F: Callable](function: F) -> F:
    """Graphs and models refer to themselves, and hold far more than the collector can see."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        # Only the job's own objects are searched. All of TensorFlow's would take half a second.
        if sets_aside := not gc.get_freeze_count():
            gc.freeze()
        try:
            return function(*arguments, **keywords)
        finally:
            gc.collect()
            if sets_aside:
                gc.unfreeze()

    return cast(F, call)
