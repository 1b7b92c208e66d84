"""The shapes of the encoder's layers, and the small steps that read them."""

import functools
from dataclasses import dataclass
from typing import Any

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
