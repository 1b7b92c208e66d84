"""The encoder's weights, and the small steps that read them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from tfpipe.backends.kernels import Kernels, Padded
from tfpipe.models.text.architecture import Architecture

Weights = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]

ACTIVATIONS = {
    "gelu": functools.partial(ops.gelu, approximate=False),
    "gelu_new": functools.partial(ops.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "silu": ops.silu,
    "tanh": ops.tanh,
}


class Part(keras.layers.Layer):
    """A layer whose weights are made at once, as zeros for a checkpoint to fill."""

    def __init__(self, name: str, shapes: Shapes) -> None:
        super().__init__(name=name)
        self.w = {
            key: self.add_weight(shape=shape, initializer="zeros", name=key, autocast=False)
            for key, shape in shapes.items()
        }
        self._held: Callable[[], Weights] | None = None
        self.built = True

    def hold(self) -> None:
        """Casts its weights once and for all."""
        held = self.read()
        self._held = lambda: held  # Keras would track a dict as more weights.

    def read(self) -> Weights:
        """In the precision to compute in.

        Norms stay in float32. So do tables, since a cast would copy all that is not looked up.
        """
        if self._held:
            return self._held()
        return {
            key: ops.cast(
                weight.value,
                "float32" if "norm" in key or "embeddings" in key else self.compute_dtype,
            )
            for key, weight in self.w.items()
        }


def dense_shapes(name: str, inputs: int, outputs: int, has_bias: bool = True) -> Shapes:
    return {f"{name}_kernel": (inputs, outputs)} | (
        {f"{name}_bias": (outputs,)} if has_bias else {}
    )


def norm_shapes(name: str, width: int, a: Architecture) -> Shapes:
    return {f"{name}_scale": (width,)} | (
        {} if "norm" in a.unbiased else {f"{name}_bias": (width,)}
    )


@dataclass(frozen=True)
class Call:
    """One batch on its way through the model."""

    a: Architecture
    kernels: Kernels
    mask: Any
    tokens: Padded
    dtype: str
    seed: Any
    """None unless it trains."""

    def drop(self, x: Any, rate: float, place: int) -> Any:
        if self.seed is None or not rate:
            return x
        return self.kernels.dropout(x, rate, self.seed + ops.array([place, 0], self.seed.dtype))

    def dense(self, x: Any, w: Weights, name: str) -> Any:
        return self.kernels.dense(x, w[f"{name}_kernel"], w.get(f"{name}_bias"))

    def norm(self, x: Any, w: Weights, name: str) -> Any:
        return self.kernels.layer_norm(x, w[f"{name}_scale"], w.get(f"{name}_bias"), self.a.epsilon)
