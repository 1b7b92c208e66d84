"""Dense layers that pass over the padding."""

from typing import Any

import tensorflow as tf

from tfpipe.backends.kernels import Padded

_ROUND = 64


class Packed(Padded):
    """The list leaves padding out, so its length is dynamic.

    In attention, a padded slot holds a copy of some token. It is masked, so it has no gradient.
    """

    def __init__(self, mask: Any, heads: int, size: int) -> None:
        super().__init__(mask, heads, size)
        # A row's first token always stays, so that filler rows have one too.
        kept = (mask > 0) | (tf.range(self.width) == 0)
        # oneDNN spends milliseconds on each new size, so some padding stays to make it a round one.
        left_out = tf.cumsum(tf.cast(tf.reshape(~kept, [-1]), tf.int32))
        kept |= tf.reshape(left_out <= (left_out[-1] - tf.size(kept)) % _ROUND, tf.shape(kept))
        self._places = tf.cast(tf.where(kept), tf.int32)
        self._token = tf.reshape(
            tf.cumsum(tf.cast(tf.reshape(kept, [-1]), tf.int32)) - 1, tf.shape(kept)
        )
        # Both forms as lists of one head's vectors, so that one gather moves and transposes.
        head, part = tf.range(heads), tf.range(3)
        row, column = self._places[:, :1], self._places[:, 1:]
        self._slot = (row * heads + head) * self.width + column
        self._vector = self._token[:, None, :] * heads + head[:, None]
        self._qkv_slot = self._slot[:, None, :] + part[:, None] * tf.size(self._vector)
        token_part = self._token[:, None, :] * 3 + part[:, None, None, None]
        self._qkv_vector = token_part * heads + head[:, None]
        # One past the end is a vector of zeros.
        self._vector = tf.where(kept[:, None, :], self._vector, tf.size(self._slot))

    def flatten(self, by_row: Any) -> Any:
        return tf.gather_nd(by_row, self._places)

    def split_heads(self, qkv: Any) -> list[Any]:
        return tf.unstack(self._move(qkv, self._qkv_vector, self._qkv_slot), 3)

    def join_heads(self, context: Any) -> Any:
        moved = self._move(context, self._slot, self._vector, with_zeros=True)
        return tf.reshape(moved, [-1, self.heads * self.size])

    def by_row(self, x: Any) -> Any:
        return tf.gather_nd(x, self._token[..., None])

    def firsts(self, x: Any) -> Any:
        return tf.gather_nd(x, self._token[:, 0, None])

    def _move(self, x: Any, there: Any, back: Any, with_zeros: bool = False) -> Any:
        """A gather whose gradient is a gather too, which is far cheaper than a scatter."""

        @tf.custom_gradient
        def move(x: Any) -> Any:
            def gradient(upstream: Any) -> Any:
                vectors = tf.reshape(upstream, [-1, self.size])
                if with_zeros:
                    vectors = tf.concat([vectors, tf.zeros([1, self.size], x.dtype)], 0)
                return tf.reshape(tf.gather(vectors, back), tf.shape(x))

            return tf.gather(tf.reshape(x, [-1, self.size]), there), gradient

        return move(x)
