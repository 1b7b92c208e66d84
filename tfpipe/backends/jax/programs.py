"""A replica's function, compiled for a mesh of hosts and their devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from tfpipe.backends.base import TRACING
from tfpipe.plumbing.errors import UserError

HOSTS, LOCAL = AXES = ("hosts", "local")
WHOLE, BY_ROW = PartitionSpec(), PartitionSpec(AXES)


def place(mesh: Mesh, values: Any, spec: PartitionSpec = WHOLE) -> jax.Array:
    """An array that every host has."""
    values = np.asarray(values)
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, spec), values.__getitem__)


def place_batch(mesh: Mesh, batch: dict[str, Any]) -> dict[str, Any]:
    """This host's rows."""
    for name, values in (batch["inputs"] | batch["labels"]).items():
        if getattr(values, "dtype", None) == np.int64 and (values != values.astype("i4")).any():
            raise UserError(
                f"{name!r} holds whole numbers past 32 bits, which JAX would cut short. "
                "Give the feature `dtype: float32`, or use --backend tensorflow."
            )
    return jax.make_array_from_process_local_data(NamedSharding(mesh, BY_ROW), batch)


def fetch(array: jax.Array) -> np.ndarray:
    """From this host's devices alone, which hold all of it between them."""
    whole = np.empty(array.shape, array.dtype)
    for shard in {str(each.index): each for each in array.addressable_shards}.values():
        whole[shard.index] = shard.data
    return whole


class Program:
    """`function(state, *rest)`. It is compiled anew for each shape of the last argument.

    Arrays that it closes over become arguments too. So a program holds nothing of one fold, such
    as the scale of its numbers, and the next fold finds it in the cache.
    """

    def __init__(
        self, mesh: Mesh, function: Callable, given: tuple, returned: Any, reuses_state: bool
    ) -> None:
        """`given` and `returned` say how the arguments and the results lie on the mesh."""
        self._mesh, self._donated = mesh, (1,) * reuses_state
        self._function = jax.shard_map(
            function, mesh=mesh, in_specs=given, out_specs=returned, check_vma=False
        )
        self._by_shape: dict[tuple, Callable] = {}

    def __call__(self, *arguments: Any) -> Any:
        shapes = tuple(each.shape for each in jax.tree.leaves(arguments[-1]))
        with TRACING:
            if shapes not in self._by_shape:
                jitted, constants = self.trace(*arguments)
                self._by_shape[shapes] = functools.partial(jitted, constants)
        return self._by_shape[shapes](*arguments)

    def trace(self, *arguments: Any) -> tuple[Any, list]:
        """A jitted function, and the constants that it takes before these arguments."""
        traced, results = jax.make_jaxpr(self._function, return_shape=True)(*arguments)

        def step(constants: list, *arguments: Any) -> Any:
            found = jax.core.eval_jaxpr(traced.jaxpr, constants, *jax.tree.leaves(arguments))
            return jax.tree.unflatten(jax.tree.structure(results), found)

        constants = [place(self._mesh, each) for each in traced.consts]
        return jax.jit(step, donate_argnums=self._donated), constants
