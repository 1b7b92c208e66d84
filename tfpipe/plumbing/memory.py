"""Give memory back after a job, so that many of them in one process do not grow it."""

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable)


def releasing_memory(function: F) -> F:
    """Graphs and models refer to themselves, and hold far more than the collector can see."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        gc.collect()
        return result

    return cast(F, call)
