"""Run independent, repeatable tasks: here, in worker processes, or on a Ray cluster."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future
from contextlib import contextmanager
from typing import Any

import loky
import pyarrow as pa

from tfpipe.plumbing import limits
from tfpipe.plumbing.errors import UserError, check_choice, check_range, require_extra

Task = Callable[[], Any]
Run = Callable[[Iterable[Task]], Iterator[Any]]
"""Yields each task's result, in order, taking tasks only as fast as they are done."""

# Below this much input, starting workers takes longer than the work.
_WORTH_WORKERS_BYTES = 20 << 20
_BYTES_PER_WORKER = 6 << 20
# Text is tokenized and pictures are decoded; any other work on a byte takes this share of that.
LIGHT_WORK = 0.1


@contextmanager
def start(engine: str, workers: int | None, input_bytes: int) -> Iterator[Run]:
    check_choice("engine", engine, ("local", "ray"))
    check_range(1, limits.PROCESSES, workers=workers)
    if engine == "ray":
        with _on_ray(workers) as run:
            yield run
        return
    if workers is None:
        useful = input_bytes // _BYTES_PER_WORKER if input_bytes > _WORTH_WORKERS_BYTES else 1
        workers = min(loky.cpu_count(), useful)
    if workers == 1:
        yield lambda tasks: (task() for task in tasks)
        return
    # loky, unlike multiprocessing, neither forks TensorFlow's threads nor reruns the user's script.
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_prepare_worker,
        initargs=(os.getpid(),),
        env={"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"},
    )
    try:
        yield _bounded(pool.submit, workers)
    except BrokenExecutor:
        raise UserError(
            "A worker process died, perhaps for lack of memory. "
            "Run the same command to continue, if need be with fewer --workers."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)


def _bounded(submit: Callable[[Task], Future], workers: int) -> Run:
    def run(tasks: Iterable[Task]) -> Iterator[Any]:
        pending: deque[Future] = deque()
        for task in tasks:
            pending.append(submit(task))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()

    return run


def _prepare_worker(parent: int) -> None:
    pa.set_cpu_count(1)

    def follow_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=follow_parent, daemon=True).start()


def _call(task: Task) -> Any:
    return task()


@contextmanager
def _on_ray(workers: int | None) -> Iterator[Run]:
    require_extra("ray", "ray")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    is_ours = not ray.is_initialized()
    if is_ours:
        address = os.environ.get("RAY_ADDRESS")
        local = {} if address else {"num_cpus": workers, "include_dashboard": False}
        ray.init(address or "local", logging_level="ERROR", log_to_driver=False, **local)
    remote = ray.remote(_call)  # Ray reruns a task whose worker dies.
    try:
        workers = workers or int(ray.cluster_resources().get("CPU", 1))
        yield _bounded(lambda task: remote.remote(task).future(), workers)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    finally:
        if is_ours:
            ray.shutdown()
