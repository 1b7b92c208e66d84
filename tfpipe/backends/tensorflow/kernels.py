"""The kernels in the forms that run fastest without a compiler."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import ops as graph_ops

from tfpipe.backends.kernels import Adam, Kernels, standardized
from tfpipe.backends.tensorflow.packing import Packed

_GELU_SCALE = -(0.5**0.5)
_SCORES_AT_ONCE = 1 << 19
_POOL_SHAPE = (512, 32)
_LOG_TWO_OVER_ROOT_PI = math.log(2 / math.sqrt(math.pi))


def assign_here(variable: Any, value: Any) -> None:
    """Sets this replica's copy. Every replica computes the same value, so the copies stay equal."""
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)


@contextmanager
def forgetting_gradients() -> Iterator[None]:
    """Around a trace. TensorFlow keeps each custom gradient for ever, and with it the model.

    A tape has its own reference, and no public call removes the other.
    """
    registered = graph_ops.gradient_registry._registry
    before = set(registered)
    try:
        yield
    finally:
        for name in registered.keys() - before:
            if name.startswith("CustomGradient-"):
                del registered[name]


def _erfc(x: Any) -> Any:
    """TensorFlow's own takes three times as long in float32, and eight times in bfloat16."""
    return tf.cast(1 - tf.math.erf(tf.cast(x, tf.float32)), x.dtype)


def _is_gated(w: dict[str, Any]) -> bool:
    return w["inner_kernel"].shape[1] != w["outer_kernel"].shape[0]


class UncompiledKernels(Kernels):
    layout = Packed

    def __init__(self, fuses: bool = False) -> None:
        """`fuses` is for a processor on which oneDNN's fused forms are the faster ones."""
        self._fuses = fuses

    def for_prediction(self) -> Kernels:
        return FusedKernels() if self._fuses else PredictingKernels()

    def lookup(self, table: Any, ids: Any) -> Any:
        return tf.gather(table, ids)

    def dense(self, x: Any, kernel: Any, bias: Any) -> Any:
        if bias is None:
            return tf.matmul(x, kernel)
        # The extra axis keeps oneDNN from fusing the two ops, which makes them a third slower.
        return tf.squeeze(tf.nn.bias_add(tf.expand_dims(tf.matmul(x, kernel), 0), bias), 0)

    def scores(self, query: Any, key: Any, scale: float, bias: Any) -> Any:
        return tf.matmul(query * scale, key, transpose_b=True) + bias

    def gelu_between(self, w: dict[str, Any]) -> tuple[Callable, dict[str, Any]]:
        """`n * erfc(n)`, which is `s * gelu(n / s)`.

        With the scale s folded into the weights on both sides, forward and backward take 7 passes
        over the layer's largest tensor instead of 15.
        """

        @tf.custom_gradient
        def scaled(n: Any) -> Any:
            tail = _erfc(n)

            def gradient(upstream: Any) -> Any:
                with tf.control_dependencies([upstream]):  # Or it is held from the forward pass.
                    return upstream * (tail - tf.exp(_LOG_TWO_OVER_ROOT_PI - tf.square(n)) * n)

            return n * tail, gradient

        # A gate is scaled with the rest of its layer, so it passes s on too.
        scales = {"inner_kernel": _GELU_SCALE, "inner_bias": _GELU_SCALE}
        scales |= {} if _is_gated(w) else {"outer_kernel": _GELU_SCALE}
        return scaled, w | {key: w[key] * scale for key, scale in scales.items() if key in w}

    def layer_norm(self, x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
        bias = tf.zeros_like(scale) if bias is None else bias

        @tf.custom_gradient
        def normalize(x: Any, scale: Any, bias: Any) -> Any:
            unit, inverse = standardized(x, epsilon)

            def gradient(upstream: Any) -> tuple:
                product, by_unit = upstream * unit, upstream * scale
                along = tf.reduce_mean(product * scale, 1, keepdims=True)
                by_x = by_unit - tf.reduce_mean(by_unit, 1, keepdims=True) - unit * along
                return by_x * inverse, tf.reduce_sum(product, 0), tf.reduce_sum(upstream, 0)

            return tf.nn.bias_add(unit * scale, bias), gradient

        return tf.cast(normalize(tf.cast(x, tf.float32), scale, bias), x.dtype)

    def dropout(self, x: Any, rate: float, seed: Any) -> Any:
        # Random numbers would cost a tenth of the step. So the mask is put together from short
        # stretches, each picked at random from a small pool that is new every time.
        pool = tf.nn.experimental.stateless_dropout(tf.ones(_POOL_SHAPE, x.dtype), rate, seed)
        size = tf.size(x)
        picks = tf.random.stateless_uniform(
            [size // _POOL_SHAPE[1] + 1], seed[::-1], 0, _POOL_SHAPE[0], tf.int32
        )
        return x * tf.reshape(tf.reshape(tf.gather(pool, picks), [-1])[:size], tf.shape(x))

    def adam(self, weight: Any, first: Any, second: Any, gradient: Any, terms: Adam) -> tuple:
        """One fused op, in the variables' own memory."""
        if terms.decay:
            assign_here(weight, weight * (1 - terms.rate * terms.decay))
        tf.raw_ops.ResourceApplyAdam(
            var=weight.handle,
            m=first.handle,
            v=second.handle,
            beta1_power=terms.powers[0],
            beta2_power=terms.powers[1],
            lr=terms.rate,
            beta1=terms.betas[0],
            beta2=terms.betas[1],
            epsilon=terms.epsilon,
            grad=tf.math.multiply_no_nan(gradient, terms.factor),
        )
        return weight, first, second


class PredictingKernels(UncompiledKernels):
    def gelu_between(self, w: dict[str, Any]) -> tuple[Callable, dict[str, Any]]:
        return lambda x: x * _erfc(x * _GELU_SCALE) * 0.5, w

    def attend(
        self, query: Any, key: Any, value: Any, scale: float, bias: Any, drop: Callable
    ) -> Any:
        """A few rows at a time, so that their scores stay in the cache."""
        rows, heads, width, _ = tf.unstack(tf.shape(query), 4)
        step = tf.maximum(1, _SCORES_AT_ONCE // heads // width // width)

        def of_some(number: Any, found: tf.TensorArray) -> tuple:
            q, k, v, b = (
                each[number * step : (number + 1) * step] for each in (query, key, value, bias)
            )
            return number + 1, found.write(number, Kernels.attend(self, q, k, v, scale, b, drop))

        count, shape = (rows - 1) // step + 1, [None, *query.shape[1:]]
        found = tf.TensorArray(query.dtype, count, infer_shape=False, element_shape=shape)
        return tf.while_loop(lambda n, _: n < count, of_some, (0, found), parallel_iterations=1)[
            1
        ].concat()


class FusedKernels(PredictingKernels):
    """Spelled as TensorFlow's rewriter must find them, to make one oneDNN call of each."""

    def dense(self, x: Any, kernel: Any, bias: Any) -> Any:
        """A GELU or a sum that follows goes into the call too."""
        return tf.matmul(x, kernel) if bias is None else tf.nn.bias_add(tf.matmul(x, kernel), bias)

    def gelu_between(self, w: dict[str, Any]) -> tuple[Callable, dict[str, Any]]:
        return super().gelu_between(w) if _is_gated(w) else (tf.nn.gelu, w)

    def scores(self, query: Any, key: Any, scale: float, bias: Any) -> Any:
        return tf.matmul(query, key, adjoint_b=True) * scale + bias

    def layer_norm(self, x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
        """As Keras 2 did it: a batch norm with a channel for each token."""
        shape, none = tf.shape(x), tf.constant([])
        unit = tf.raw_ops.FusedBatchNormV3(
            x=tf.reshape(x, [1, shape[0], x.shape[1], 1]),
            scale=tf.fill([shape[0]], 1.0),
            offset=tf.fill([shape[0]], 0.0),
            mean=none,
            variance=none,
            epsilon=epsilon,
            data_format="NCHW",
        )[0]
        bias = tf.zeros_like(scale) if bias is None else bias
        normal = tf.reshape(unit, shape) * tf.cast(scale, x.dtype) + tf.cast(bias, x.dtype)
        return tf.ensure_shape(normal, x.shape)
