"""The steps that a back end may have faster forms of. These, in `keras.ops`, suit a compiler."""

from collections.abc import Callable
from typing import Any, NamedTuple

import keras
from keras import ops


class Padded:
    """Dense layers see one flat list of tokens; attention sees `[rows, heads, width, size]`.

    Here the list holds every slot, so all shapes are static.
    """

    def __init__(self, mask: Any, heads: int, size: int) -> None:
        self.rows, self.width = ops.shape(mask)
        self.heads, self.size = heads, size

    def flatten(self, by_row: Any) -> Any:
        return ops.reshape(by_row, (-1, *by_row.shape[2:]))

    def split_heads(self, qkv: Any) -> list[Any]:
        qkv = ops.reshape(qkv, (self.rows, self.width, 3, self.heads, self.size))
        return ops.unstack(ops.transpose(qkv, (2, 0, 3, 1, 4)), 3)

    def join_heads(self, context: Any) -> Any:
        return ops.reshape(ops.transpose(context, (0, 2, 1, 3)), (-1, self.heads * self.size))

    def by_row(self, x: Any) -> Any:
        return ops.reshape(x, (self.rows, self.width, self.heads * self.size))

    def firsts(self, x: Any) -> Any:
        return self.by_row(x)[:, 0]


class Adam(NamedTuple):
    """One weight's terms for one update. To skip it, the rate and factor are 0 and betas 1."""

    rate: Any
    decay: float
    factor: Any
    """Of the gradient. If it is 0, the gradient may be infinite."""
    betas: tuple
    powers: tuple
    epsilon: float


class _GivenSeed(keras.random.SeedGenerator):
    """Keras takes no tensor as a seed."""

    def __init__(self, seed: Any) -> None:
        self._seed = seed

    def next(self, ordered: bool = True) -> Any:
        return self._seed


class Kernels:
    layout: type[Padded] = Padded

    def for_prediction(self) -> "Kernels":
        """Those that need keep nothing for a gradient."""
        return self

    def lookup(self, table: Any, ids: Any) -> Any:
        return ops.take(table, ids, axis=0)

    def dense(self, x: Any, kernel: Any, bias: Any) -> Any:
        """The bias may be None, as may a norm's."""
        return ops.matmul(x, kernel) if bias is None else ops.matmul(x, kernel) + bias

    def scores(self, query: Any, key: Any, scale: float, bias: Any) -> Any:
        return ops.matmul(query * scale, ops.swapaxes(key, -1, -2)) + bias

    def attend(
        self, query: Any, key: Any, value: Any, scale: float, bias: Any, drop: Callable
    ) -> Any:
        return ops.matmul(drop(ops.softmax(self.scores(query, key, scale, bias))), value)

    def gelu_between(self, w: dict[str, Any]) -> tuple[Callable, dict[str, Any]]:
        """GELU between the `inner` and `outer` layers of `w`, and the weights to use with it."""
        return lambda x: ops.gelu(x, approximate=False), w

    def layer_norm(self, x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
        """Of `[tokens, width]`, computed in float32."""
        unit, _ = standardized(ops.cast(x, "float32"), epsilon)
        return ops.cast(unit * scale if bias is None else unit * scale + bias, x.dtype)

    def dropout(self, x: Any, rate: float, seed: Any) -> Any:
        return keras.random.dropout(x, rate, seed=_GivenSeed(seed))

    def adam(self, weight: Any, first: Any, second: Any, gradient: Any, terms: Adam) -> tuple:
        """The new weight and moments. A back end may reuse the memory of the old ones."""
        gradient = ops.where(terms.factor == 0, 0.0, gradient * terms.factor)
        first = first + (gradient - first) * (1 - terms.betas[0])
        second = second + (ops.square(gradient) - second) * (1 - terms.betas[1])
        size = terms.rate * ops.sqrt(1 - terms.powers[1]) / (1 - terms.powers[0])
        decayed = weight * (1 - terms.rate * terms.decay)
        return decayed - size * first / (ops.sqrt(second) + terms.epsilon), first, second


def standardized(x: Any, epsilon: float) -> tuple[Any, Any]:
    """Each row at mean 0 and variance 1, and the factor that it took."""
    centred = x - ops.mean(x, axis=1, keepdims=True)
    inverse = ops.rsqrt(ops.mean(ops.square(centred), axis=1, keepdims=True) + epsilon)
    return centred * inverse, inverse
