"""The back end itself: what a replica exchanges with the others."""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

import jax
import jax.numpy as jnp
import keras
import numpy as np
from jax import lax
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from tfpipe.backends.base import Backend, PureStep, Whole
from tfpipe.backends.jax import devices
from tfpipe.backends.jax.forward import Forward, single_batches
from tfpipe.backends.jax.programs import AXES, HOSTS, LOCAL
from tfpipe.backends.jax.stepping import Stepper, on_host
from tfpipe.backends.kernels import Kernels
from tfpipe.plumbing.accelerators import Accelerator

if TYPE_CHECKING:
    from tfpipe.backends.feed import Feed


def start(name: str, precision: str, found: Accelerator, paths: list[str]) -> "Hardware":
    mesh, found = devices.mesh_for(name, found)
    if name == "auto":
        name = "mirrored" if mesh.size > 1 else "single"
    return Hardware(
        name=name,
        precision=found.precision(precision),
        accelerator=found,
        kernels=JaxKernels(),
        compiles=True,
        is_chief=jax.process_index() == 0,
        mesh=mesh,
    )


class JaxKernels(Kernels):
    def dropout(self, x: Any, rate: float, seed: Any) -> Any:
        """With the device's own generator, where JAX's default is computed in software."""
        key = jax.random.wrap_key_data(jax.random.bits(seed, (4,)), impl="rbg")
        return jnp.where(jax.random.bernoulli(key, 1 - rate, x.shape), x / (1 - rate), 0)


@dataclass(frozen=True, kw_only=True)
class Hardware(Backend):
    title = "JAX"

    mesh: Mesh

    @property
    def replicas(self) -> int:
        return self.mesh.size

    @property
    def parts(self) -> int:
        return self.mesh.shape[LOCAL]

    @property
    def has_other_workers(self) -> bool:
        return jax.process_count() > 1

    def scope(self) -> AbstractContextManager:
        return on_host()

    def for_layers(self, layers: list) -> Self:
        """Keras cannot synchronise batch norm on JAX, and has no public way in."""
        for layer in layers:
            if isinstance(layer, keras.layers.BatchNormalization):
                layer._moments = functools.partial(_moments_of_all, layer.axis)
        return self

    def total(self, value: float) -> float:
        if not self.has_other_workers:
            return value
        # As two halves, since JAX has no float64.
        halves = multihost_utils.process_allgather(np.array([value], np.float64).view(np.uint32))
        return float(np.ascontiguousarray(halves).view(np.float64).sum())

    def stepper(self, step: PureStep, facts: dict[str, np.ndarray], feed: "Feed") -> Stepper:
        return Stepper(self.mesh, step, facts, feed)

    def forward(self, model: Callable, weights: list, feed: "Feed") -> Forward:
        return Forward(self.mesh, model, weights, feed)

    def function(self, model: Callable, weights: list) -> Callable[[Any], np.ndarray]:
        return single_batches(self.mesh, model, weights)

    def profiling(self, folder: str) -> AbstractContextManager:
        return jax.profiler.trace(folder)

    def gradients(
        self, function: Callable, weights: Sequence, wholes: Sequence[Whole]
    ) -> tuple[list, Any]:
        """Weights travel as narrow as the model reads them, and so do their gradients.

        The gradient of a gather gives each device the host's sum for its own part.
        """

        def of_parts(parts: list) -> Any:
            gathered = map(_gathered, parts, wholes)
            return function([a.astype(b.dtype) for a, b in zip(gathered, weights, strict=True)])

        parts = [each.astype(whole.dtype) for each, whole in zip(weights, wholes, strict=True)]
        gradients, others = jax.grad(of_parts, has_aux=True)(parts)
        across = HOSTS if self.mesh.shape[HOSTS] > 1 else ()
        return [
            lax.psum(each, AXES if each.shape == whole.shape else across)
            for each, whole in zip(gradients, wholes, strict=True)
        ], others

    def sum_over_replicas(self, gradients: list) -> list:
        return gradients

    def squared_norm(self, gradients: list, whole_shapes: Sequence[tuple]) -> Any:
        shares = (
            jnp.sum(jnp.square(each)) / (self.parts if each.shape == shape else 1)
            for each, shape in zip(gradients, whole_shapes, strict=True)
        )
        return lax.psum(sum(shares), LOCAL)

    def replica_number(self) -> Any:
        return lax.axis_index(AXES)


def _gathered(part: Any, whole: Whole) -> Any:
    for axis in np.flatnonzero(np.not_equal(part.shape, whole.shape)):
        return lax.all_gather(part, LOCAL, axis=int(axis), tiled=True)
    return part


def _moments_of_all(axis: int, x: Any, mask: Any) -> tuple[Any, Any]:
    """Over the rows of all replicas, and the places that `mask` keeps."""
    axes = tuple(n for n in range(x.ndim) if n != axis % x.ndim)
    kept = jnp.broadcast_to(True if mask is None else jnp.expand_dims(mask, axis), x.shape)

    def mean(values: Any) -> Any:
        sums = [jnp.sum(jnp.where(kept, each, 0), axes, keepdims=True) for each in (values, 1.0)]
        total, count = lax.psum(sums, AXES)
        return total / jnp.maximum(count, 1)

    centre = mean(x)
    return centre.reshape(-1), mean(jnp.square(x - centre)).reshape(-1)
