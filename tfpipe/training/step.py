"""The one training step, for every back end: `(state, facts, batch) -> (state, totals)`."""

import re
from collections import Counter
from typing import Any

import keras
import numpy as np
from keras import ops

from tfpipe.backends.base import Backend, State, Totals, Whole
from tfpipe.models.network import Network
from tfpipe.recipe import Recipe
from tfpipe.training.objective import Objective
from tfpipe.training.optimizer import AdamW

# A layer may advance its seed this often in one step without meeting the next step's.
_SEEDS_PER_STEP = 64


def by_name(weights: list[Any]) -> dict[str, Any]:
    """Keras numbers layers through the whole process, so here they are counted anew."""
    seen: Counter[str] = Counter()
    named = {}
    for weight in weights:
        path = re.sub(r"_\d+(?=/|$)", "", weight.path)
        named[f"weights/{path}:{seen[path]}"] = weight
        seen[path] += 1
    return named


class Step:
    def __init__(
        self, network: Network, objective: Objective, recipe: Recipe, backend: Backend
    ) -> None:
        self._network, self._objective, self._backend = network, objective, backend
        self.weights = by_name(network.model.weights)
        trainable = set(map(id, network.model.trainable_weights))
        self._trained = {name: w for name, w in self.weights.items() if id(w) in trainable}
        self._optimizer = AdamW(
            self._trained, network.new_weights, recipe.weight_decay, recipe.clip_norm, backend
        )
        dtypes = network.dtypes_read()
        self._wholes = [Whole(tuple(w.shape), dtypes[id(w)]) for w in self._trained.values()]
        self.divisible = {
            prefix + name
            for name, weight in self._trained.items()
            for prefix in ("", "first/", "second/", "sum/")
            if not weight.constraint
        }
        self._accumulates = recipe.accumulate > 1
        self._generators = [v for v in network.model.variables if "seed_generator" in v.path]
        self._seeds = np.random.default_rng(recipe.seed).integers(
            0, 2**30, (backend.replicas, len(self._generators)), np.int32
        )

    def first_state(self) -> dict[str, np.ndarray]:
        """Dropout is seeded from the number of batches, so there is no random state."""
        return self._optimizer.first_state() | {"batches": np.array(0, np.int32)}

    def first_sums(self) -> dict[str, np.ndarray]:
        trained = self._trained if self._accumulates else {}
        return {f"sum/{name}": np.zeros(w.shape, np.float32) for name, w in trained.items()}

    def learn(self, state: State, facts: State, batch: dict[str, Any]) -> tuple[State, Totals]:
        """An update or, if batches accumulate, this batch's part of one."""
        seeds = self._seed_states(state)
        differentiate = self._backend.as_piece(
            lambda: self._differentiate(state, facts, batch, seeds)
        )
        gradients, changed, totals = differentiate()
        state = state | changed | {"batches": state["batches"] + 1}
        if self._accumulates:
            sums = zip((f"sum/{name}" for name in self._trained), gradients, strict=True)
            return state | {name: state[name] + gradient for name, gradient in sums}, totals
        state, is_bad = self._optimizer.apply(state, facts, gradients)
        return state, totals._replace(bad_updates=is_bad)

    def flush(self, state: State, facts: State) -> tuple[State, Totals]:
        """Applies what has been accumulated."""
        sums = {f"sum/{name}": ops.copy(state[f"sum/{name}"]) for name in self._trained}
        state, is_bad = self._optimizer.apply(state, facts, list(sums.values()))
        emptied = {name: ops.zeros_like(total) for name, total in sums.items()}
        return state | emptied, Totals(bad_updates=is_bad)

    def _differentiate(
        self, state: State, facts: State, batch: dict[str, Any], seeds: list
    ) -> tuple[list, State, Totals]:
        def scaled_loss(trained: list) -> tuple[Any, tuple]:
            values = state | dict(zip(self._trained, trained, strict=True))
            outputs, penalty, changed = self._call_model(values, seeds, batch["inputs"])
            loss, weight = self._objective.total(outputs, batch, facts)
            # Divided by a constant, so that a row weighs the same in a short batch as in a full.
            scaled = (loss + penalty * weight) / facts["weight_per_update"] * state["loss_scale"]
            return scaled, (changed, loss, weight)

        gradients, (changed, loss, weight) = self._backend.gradients(
            scaled_loss, [state[name] for name in self._trained], self._wholes
        )
        masks = _attention_masks(batch["inputs"])
        totals = Totals(
            loss,
            weight,
            rows=ops.sum(batch["sample_weight"]),
            tokens=sum((ops.cast(ops.sum(mask), "float32") for mask in masks), 0.0),
            slots=sum((ops.cast(ops.size(mask), "float32") for mask in masks), 0.0),
        )
        return [ops.cast(each, "float32") for each in gradients], changed, totals

    def _call_model(self, state: State, seeds: list, inputs: Any) -> tuple[Any, Any, State]:
        """Outputs, the model's own losses, and weights that it sets itself, as batch norm does."""
        model = self._network.model
        values = [(weight, state[name]) for name, weight in self.weights.items()]
        with keras.StatelessScope(values + seeds, collect_losses=True) as scope:
            outputs = self._network(inputs, training=True)
            penalties = [w.regularizer(w) for w in model.trainable_weights if w.regularizer]
        penalty = sum(ops.sum(ops.cast(each, "float32")) for each in scope.losses + penalties)
        others = (name for name in self.weights if name not in self._trained)
        now = {name: scope.get_current_value(self.weights[name]) for name in others}
        return outputs, penalty, {n: value for n, value in now.items() if value is not state[n]}

    def _seed_states(self, state: State) -> list[tuple[Any, Any]]:
        """Keras's own seeds are the same on all replicas, and so would be their dropout masks."""
        seeds = ops.take(self._seeds, self._backend.replica_number(), axis=0)
        counter = state["batches"] * _SEEDS_PER_STEP
        return [
            (generator, ops.cast(ops.stack([seeds[number], counter]), generator.dtype))
            for number, generator in enumerate(self._generators)
        ]


def _attention_masks(inputs: dict[str, Any]) -> list:
    return [each["attention_mask"] for each in inputs.values() if isinstance(each, dict)]
