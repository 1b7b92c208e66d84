"""Run a model over an epoch's batches, on all devices, ahead of whoever reads the results."""

import functools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import keras
import numpy as np
from jax.sharding import Mesh

from tfpipe.backends.base import KeptStream, outputs_and_rows, run_ahead
from tfpipe.backends.jax.programs import AXES, BY_ROW, WHOLE, Program, place, place_batch

if TYPE_CHECKING:
    from tfpipe.backends.feed import Feed

_STEPS_AHEAD = 8


def _program(mesh: Mesh, function: Callable, weights: list) -> Program:
    def apply(values: list, batch: dict[str, Any]) -> Any:
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            return jax.lax.all_gather(function(batch), AXES, tiled=True)

    return Program(mesh, apply, (WHOLE, BY_ROW), WHOLE, reuses_state=False)


def single_batches(mesh: Mesh, model: Callable, weights: list) -> Callable[[Any], np.ndarray]:
    program = _program(mesh, lambda batch: model(batch["inputs"]), weights)
    values = functools.cache(lambda: [place(mesh, each) for each in weights])
    return lambda inputs: np.asarray(
        program(values(), place_batch(mesh, {"inputs": inputs, "labels": {}}))
    )


class Forward:
    def __init__(self, mesh: Mesh, model: Callable, weights: list, feed: "Feed") -> None:
        self._mesh, self.weights, self._feed = mesh, weights, feed
        self.program = _program(mesh, functools.partial(outputs_and_rows, model), weights)
        self._stream = KeptStream(lambda: feed.arrays(jax.process_index(), jax.process_count(), 0))

    def __call__(self) -> Iterator:
        values = [place(self._mesh, each) for each in self.weights]
        with self._stream.one_pass() as batches:
            started = (
                jax.copy_to_host_async(self.program(values, place_batch(self._mesh, next(batches))))
                for _ in range(self._feed.steps_in(0))
            )
            for results in run_ahead(started, _STEPS_AHEAD):
                yield jax.tree.map(np.asarray, results)
