"""The pure step on a mesh. Each of a host's devices keeps a part of what can be divided."""

import functools
import time
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, PartitionSpec

from tfpipe.backends import base
from tfpipe.backends.base import PureStep, State, Totals
from tfpipe.backends.jax.programs import (
    AXES,
    BY_ROW,
    LOCAL,
    WHOLE,
    Program,
    fetch,
    place,
    place_batch,
)

if TYPE_CHECKING:
    from tfpipe.backends.feed import Feed

_TOTALS = "totals"


def on_host() -> Any:
    """A scope that keeps the Keras variables, which only mirror the state, off the accelerator."""
    return jax.default_device(jax.local_devices(backend="cpu")[0])


def _divided(shape: tuple[int, ...], parts: int) -> PartitionSpec:
    """Along the first axis that allows it. Vectors are too small to be worth a transfer each."""
    axes = [axis for axis, size in enumerate(shape) if size % parts == 0]
    return PartitionSpec(*[None] * axes[0], LOCAL) if axes and shape[1:] and parts > 1 else WHOLE


class Stepper(base.Stepper):
    def __init__(self, mesh: Mesh, step: PureStep, facts: State, feed: "Feed") -> None:
        self._mesh, self._step, self._feed = mesh, step, feed
        self._saved = {name: tuple(each.shape) for name, each in self._first_saved().items()}
        self.specs = {
            name: _divided(each.shape, mesh.shape[LOCAL]) if name in step.divisible else WHOLE
            for name, each in self.first_state().items()
        }
        self.facts: State = {}
        self.set_facts(facts)
        self._waited = 0.0
        learn, flush = (
            functools.partial(_adding_totals, each) for each in (step.learn, step.flush)
        )
        self.learning = Program(mesh, learn, (self.specs, WHOLE, BY_ROW), self.specs, True)
        self.flushing = Program(mesh, flush, (self.specs, WHOLE), self.specs, True)

    def _first_saved(self) -> State:
        return self._step.weights | self._step.first_state()

    def first_state(self) -> State:
        totals = {_TOTALS: np.zeros(len(Totals._fields), np.float32)}
        return self._first_saved() | self._step.first_sums() | totals

    @functools.cached_property
    def _state(self) -> State:
        weights = {name: np.asarray(each) for name, each in self._step.weights.items()}
        if jax.process_count() > 1:  # A layer made before the seed was set differs between hosts.
            weights = multihost_utils.broadcast_one_to_all(weights)
        first = (self.first_state() | weights).items()
        return {name: place(self._mesh, each, self.specs[name]) for name, each in first}

    def start(self, batch: int) -> None:
        self._batches = self._feed.arrays(jax.process_index(), jax.process_count(), batch)

    def set_facts(self, facts: dict[str, np.ndarray]) -> None:
        self.facts |= {name: place(self._mesh, each) for name, each in facts.items()}

    def learn(self) -> None:
        state, started = self._state, time.perf_counter()
        batch = next(self._batches)
        if state[_TOTALS].is_ready():  # Else the devices were still busy, and did not wait.
            self._waited += time.perf_counter() - started
        self._state = self.learning(state, self.facts, place_batch(self._mesh, batch))

    def flush(self) -> None:
        self._state = self.flushing(self._state, self.facts)

    def take_totals(self) -> tuple[Totals, float]:
        totals, waited, self._waited = self.read(_TOTALS), self._waited, 0.0
        self.write(_TOTALS, np.zeros_like(totals))
        return Totals(*totals.tolist()), waited

    def update_model(self) -> None:
        with on_host():
            for name, weight in self._step.weights.items():
                weight.assign(self.read(name))

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return self._saved

    def read(self, name: str) -> np.ndarray:
        return fetch(self._state[name])

    def write(self, name: str, values: np.ndarray) -> None:
        dtype = self._state[name].dtype  # NumPy stores bfloat16 as bytes.
        values = values.view(dtype) if values.dtype.kind == "V" else values.astype(dtype)
        self._state[name] = place(self._mesh, values, self.specs[name])


def _adding_totals(function: Any, state: State, *rest: Any) -> State:
    state, totals = function(state, *rest)
    added = jax.lax.psum(jnp.array(totals, jnp.float32), AXES)
    return state | {_TOTALS: state[_TOTALS] + added}
