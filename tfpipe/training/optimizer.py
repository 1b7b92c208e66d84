"""AdamW for one replica of many, as a pure function: reduce, then clip, then update.

Keras's optimizers clip before the reduction, so their update grows with the replica count.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import ops

from tfpipe.backends.base import Backend, State
from tfpipe.backends.kernels import Adam

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_FIRST_LOSS_SCALE = 2.0**15
_UPDATES_TO_DOUBLE_SCALE = 2000
# A new layer has everything to learn, while the pretrained ones have little.
_NEW_WEIGHTS_RATE = 10.0


def schedule(peak_rate: float, warmup: float, updates: int) -> dict[str, np.ndarray]:
    """The facts that `rate_at` reads."""
    given = {"peak_rate": peak_rate, "rising": max(1, round(warmup * updates)), "updates": updates}
    return {name: np.array(value, np.float32) for name, value in given.items()}


def rate_at(facts: State, update: Any) -> Any:
    done = ops.cast(update, "float32")
    falling = (facts["updates"] - done) / (facts["updates"] - facts["rising"] + 1)
    return facts["peak_rate"] * ops.minimum((done + 1) / facts["rising"], falling)


@dataclass(frozen=True)
class AdamW:
    weights: dict[str, Any]
    """The Keras variables to train, by their names in the state. Their values are not read."""
    new_weights: list[Any]
    weight_decay: float
    clip_norm: float
    backend: Backend

    @property
    def _scales_loss(self) -> bool:
        return self.backend.precision == "float16"

    def first_state(self) -> dict[str, np.ndarray]:
        moments = {
            f"{moment}/{name}": np.zeros(weight.shape, weight.dtype)
            for name, weight in self.weights.items()
            for moment in ("first", "second")
        }
        return moments | {
            "updates": np.array(0, np.int32),
            "applied": np.array(0, np.float32),
            "loss_scale": np.array(_FIRST_LOSS_SCALE if self._scales_loss else 1, np.float32),
        }

    def apply(self, state: State, facts: State, gradients: list) -> tuple[State, Any]:
        """The new state, and 1 if the gradients were not finite and no lower scale can help."""
        summed = self.backend.sum_over_replicas(gradients)
        changed, is_bad = self._piece(state, facts, summed)
        return state | changed, is_bad

    @functools.cached_property
    def _piece(self) -> Callable:
        """One for all shapes of batch."""
        return self.backend.as_piece(self._update)

    def _update(self, state: State, facts: State, gradients: list) -> tuple[State, Any]:
        kernels, scale = self.backend.kernels, state["loss_scale"]
        shapes = [tuple(weight.shape) for weight in self.weights.values()]
        norm = ops.sqrt(self.backend.squared_norm(gradients, shapes)) / scale
        is_finite = ops.isfinite(norm)
        factor = (ops.minimum(1.0, self.clip_norm / norm) if self.clip_norm else 1.0) / scale
        # With a rate of 0 and betas of 1 an update changes nothing, so skipping needs no branch.
        go = ops.cast(is_finite, "float32")
        rate, applied = go * rate_at(facts, state["updates"]), state["applied"] + go
        shared = {
            "factor": ops.where(is_finite, factor, 0.0),
            "betas": tuple(1 - go * (1 - beta) for beta in _BETAS),
            "powers": tuple(beta ** ops.maximum(applied, 1) for beta in _BETAS),
        }
        new = {"updates": state["updates"] + 1, "applied": applied}
        for (name, weight), gradient in zip(self.weights.items(), gradients, strict=True):
            cast = functools.partial(ops.cast, dtype=weight.dtype)
            is_new = any(weight is each for each in self.new_weights)
            decays = len(weight.shape) > 1 and "embedding" not in weight.path
            terms = Adam(
                rate=cast(rate * _NEW_WEIGHTS_RATE if is_new else rate),
                decay=self.weight_decay * decays,
                epsilon=_EPSILON,
                **keras.tree.map_structure(cast, shared),
            )
            names = name, f"first/{name}", f"second/{name}"
            value, first, second = (state[each] for each in names)
            new |= zip(
                names, kernels.adam(value, first, second, cast(gradient), terms), strict=True
            )
            if weight.constraint:
                new[name] = weight.constraint(ops.copy(new[name]))
        if not self._scales_loss:
            return new, 1 - go
        growth = 2 ** (1 / _UPDATES_TO_DOUBLE_SCALE)
        new["loss_scale"] = ops.where(is_finite, scale * growth, scale / 2)
        return new, (1 - go) * ops.cast(scale < 1, "float32")
