"""The encoder's elementwise steps, in the forms that run fastest without a compiler."""

import math
from typing import Any

import tensorflow as tf

GELU_SCALE = -(0.5**0.5)

_POOL_SHAPE = (512, 32)
_LOG_TWO_OVER_ROOT_PI = math.log(2 / math.sqrt(math.pi))


def dense(x: Any, kernel: Any, bias: Any) -> Any:
    # The extra axis keeps oneDNN from fusing the two ops, which makes them a third slower.
    return tf.squeeze(tf.nn.bias_add(tf.expand_dims(tf.matmul(x, kernel), 0), bias), 0)


def gelu_for_training(x: Any) -> Any:
    """`n * erfc(n)`, which is `GELU_SCALE * gelu(n / GELU_SCALE)`.

    With the scale folded into the weights on both sides, forward and backward take 7 passes over
    the layer's largest tensor instead of 15.
    """

    @tf.custom_gradient
    def scaled(n: Any) -> Any:
        tail = tf.math.erfc(n)

        def gradient(upstream: Any) -> Any:
            with tf.control_dependencies([upstream]):  # Or it would be held from the forward pass.
                return upstream * (tail - tf.exp(_LOG_TWO_OVER_ROOT_PI - tf.square(n)) * n)

        return n * tail, gradient

    return scaled(x)


def layer_norm(x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    """Of `[tokens, width]`, computed in float32."""

    @tf.custom_gradient
    def normalize(x: Any, scale: Any, bias: Any) -> Any:
        centred = x - tf.reduce_mean(x, 1, keepdims=True)
        inverse = tf.math.rsqrt(tf.reduce_mean(tf.square(centred), 1, keepdims=True) + epsilon)
        unit = centred * inverse

        def gradient(upstream: Any) -> tuple:
            product, by_unit = upstream * unit, upstream * scale
            along = tf.reduce_mean(product * scale, 1, keepdims=True)
            by_x = (by_unit - tf.reduce_mean(by_unit, 1, keepdims=True) - unit * along) * inverse
            return by_x, tf.reduce_sum(product, 0), tf.reduce_sum(upstream, 0)

        return tf.nn.bias_add(unit * scale, bias), gradient

    return tf.cast(normalize(tf.cast(x, tf.float32), scale, bias), x.dtype)


def dropout(x: Any, rate: float, seed: Any, is_compiled: bool) -> Any:
    if not rate:
        return x
    if is_compiled:
        return tf.nn.experimental.stateless_dropout(x, rate, seed)
    # Without a compiler, random numbers cost a tenth of the step. So the mask is put together
    # from short stretches, each picked at random from a small pool that is new every time.
    pool = tf.nn.experimental.stateless_dropout(tf.ones(_POOL_SHAPE, x.dtype), rate, seed)
    size = tf.size(x)
    picks = tf.random.stateless_uniform(
        [size // _POOL_SHAPE[1] + 1], seed[::-1], 0, _POOL_SHAPE[0], tf.int32
    )
    return x * tf.reshape(tf.reshape(tf.gather(pool, picks), [-1])[:size], tf.shape(x))
