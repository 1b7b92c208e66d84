"""The encoder's elementwise steps, in the forms that run fastest without a compiler."""

from typing import Any

import tensorflow as tf


class Tokens:
    """Moves values between `[rows, width, ...]` and one flat list of tokens.

    Packed, the list leaves out padding. That needs dynamic shapes, so a TPU does not pack.
    """

    def __init__(self, mask: Any, packs: bool) -> None:
        self.shape = [
            tf.shape(mask)[n] if size is None else size for n, size in enumerate(mask.shape)
        ]
        self._slots = None
        if packs:
            # A row's first token always stays, so that filler rows have one too.
            kept = tf.reshape((mask > 0) | (tf.range(self.shape[1]) == 0), [-1])
            self._slots = tf.where(kept)[:, 0]
            self._tokens = tf.cumsum(tf.cast(kept, tf.int64)) - 1
            self._kept = kept

    def flat(self, x: Any) -> Any:
        x = tf.reshape(x, [-1, *x.shape[2:]])
        if self._slots is None:
            return x
        if not x.dtype.is_floating:
            return tf.gather(x, self._slots)
        return _gather(x, self._slots, self._tokens, self._kept)

    def padded(self, x: Any) -> Any:
        """Padding may hold any finite values: it is masked, so no gradient reaches it."""
        if self._slots is not None:
            x = _gather(x, self._tokens, self._slots, None)
        return tf.reshape(x, [*self.shape, x.shape[-1]])

    def firsts(self, x: Any) -> Any:
        if self._slots is None:
            return self.padded(x)[:, 0]
        return _dense_gradient_gather(x, self._tokens[:: self.shape[1]])


def _dense_gradient_gather(x: Any, indices: Any) -> Any:
    return tf.gather_nd(x, indices[:, None])


def _gather(x: Any, indices: Any, inverse: Any, kept: Any) -> Any:
    """A gather whose gradient is a gather too, which is far cheaper than a scatter."""

    @tf.custom_gradient
    def gather(x: Any) -> Any:
        def gradient(upstream: Any) -> Any:
            back = tf.gather(upstream, inverse)
            return back if kept is None else back * tf.cast(kept, back.dtype)[:, None]

        return tf.gather(x, indices), gradient

    return gather(x)


def gelu(x: Any) -> Any:
    return tf.nn.gelu(x)


def layer_norm(x: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    values = tf.cast(x, tf.float32)
    centred = values - tf.reduce_mean(values, -1, keepdims=True)
    variance = tf.reduce_mean(tf.square(centred), -1, keepdims=True)
    return tf.cast(centred * tf.math.rsqrt(variance + epsilon) * scale + bias, x.dtype)


def dropout(x: Any, rate: float, seed: Any) -> Any:
    return tf.nn.experimental.stateless_dropout(x, rate, seed) if rate else x
