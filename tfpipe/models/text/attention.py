"""Self-attention, and the ways in which it may know where tokens stand."""

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.layers import Call, Shapes, Weights, norm_shapes

_MASKED = -30_000.0  # Far enough for softmax, and finite in float16.


class Attention:
    """For one batch. It knows nothing of positions, which the embeddings hold."""

    def __init__(self, call: Call, shared: Weights) -> None:
        """`shared` are the weights of `shapes`, which all blocks read."""
        self._call, self._options = call, call.a.attention_options
        self._bias = ops.cast(1 - call.mask, call.dtype)[:, None, None, :] * _MASKED
        self._scale = call.tokens.size**-0.5
        self.learnt: Weights = {}
        """It comes back in `w`: a block that is recomputed has gradients only for arguments."""

    @classmethod
    def shapes(cls, a: Architecture) -> Shapes:
        return {}

    def __call__(self, x: Any, w: Weights, block: int, drop: Callable) -> Any:
        """`[tokens, width]`, before the layer that mixes the heads."""
        call = self._call
        query, key, value = call.tokens.split_heads(call.dense(x, w, "qkv"))
        query, key, bias = self._with_positions(query, key, w, block)
        return call.tokens.join_heads(
            call.kernels.attend(query, key, value, self._scale, bias, drop)
        )

    def _with_positions(self, query: Any, key: Any, w: Weights, block: int) -> tuple:
        """Query and key, and what to add to their product."""
        return query, key, self._bias

    def of_first_tokens(self, x: Any, w: Weights, block: int, drop: Callable) -> Any:
        """`[rows, width]`. Keys and values are linear in `x`, so no token needs its own.

        A query goes backwards through the key layer, and a weighted mean through the value layer.
        """
        call, tokens = self._call, self._call.tokens
        by_head = (3, tokens.heads, tokens.size)
        kernels = ops.transpose(ops.reshape(w["qkv_kernel"], (-1, *by_head)), (1, 2, 0, 3))
        to_query, to_key, to_value = ops.unstack(kernels, 3)  # Each is [heads, width, size].
        query_bias, _, value_bias = ops.unstack(ops.reshape(w["qkv_bias"], by_head)[:, :, None], 3)
        query = (ops.matmul(tokens.firsts(x)[None], to_query) + query_bias) * self._scale
        wanted = ops.swapaxes(ops.matmul(query, ops.swapaxes(to_key, 1, 2)), 0, 1)
        rows = tokens.by_row(x)
        scores = call.kernels.scores(wanted, rows, 1.0, self._bias[:, 0])
        shares = drop(ops.softmax(scores))
        mean = ops.swapaxes(ops.matmul(shares, rows), 0, 1)
        total = ops.transpose(ops.sum(shares, axis=2))[:, :, None]  # Not 1 after dropout.
        context = ops.matmul(mean, to_value) + total * value_bias
        return ops.reshape(ops.swapaxes(context, 0, 1), (-1, call.a.width))


class _Relative(Attention):
    def of_first_tokens(self, x: Any, w: Weights, block: int, drop: Callable) -> Any:
        return self._call.tokens.firsts(self(x, w, block, drop))

    def _places(self) -> Any:
        return ops.arange(self._call.tokens.width, dtype="int32")

    def _by_distance(self, numbers: np.ndarray, distances: Any) -> Any:
        """`numbers` has 0 in its middle, and its ends stand for all that is further."""
        reach = len(numbers) // 2
        return ops.take(
            numbers.astype(np.int32), ops.clip(distances, -reach, reach) + reach, axis=0
        )


class Rotary(_Relative):
    """ModernBERT's. For each block, `bases` has its longest wave and `windows` its reach, or 0."""

    def __init__(self, call: Call, shared: Weights) -> None:
        super().__init__(call, shared)
        places, size = ops.cast(self._places(), "float32")[:, None], call.tokens.size
        self._turns = {}
        for base in {*self._options["bases"]}:
            speeds = 1 / np.float32(base) ** (np.arange(0, size, 2, dtype=np.float32) / size)
            # With the first half's angles negative, a swap of the halves completes the turn.
            angles = places * np.concatenate([-speeds, speeds])
            self._turns[base] = [ops.cast(wave(angles), call.dtype) for wave in (ops.cos, ops.sin)]
        apart = ops.abs(places - ops.transpose(places))
        self._biases = {0: self._bias} | {
            window: ops.minimum(self._bias, ops.cast(apart > window, call.dtype) * _MASKED)
            for window in {*self._options["windows"]} - {0}
        }

    def _with_positions(self, query: Any, key: Any, w: Weights, block: int) -> tuple:
        cosine, sine = self._turns[self._options["bases"][block]]
        query, key = (
            each * cosine + ops.concatenate(ops.split(each, 2, axis=3)[::-1], axis=3) * sine
            for each in (query, key)
        )
        return query, key, self._biases[self._options["windows"][block]]


class Bucketed(_Relative):
    """MPNet's: a number for each head and band of distances. The table has `rows` of them."""

    _BANDS, _EXACT, _REACH = 16, 8, 128

    @classmethod
    def shapes(cls, a: Architecture) -> Shapes:
        return {"distance_embeddings": (a.attention_options["rows"], a.heads)}

    def __init__(self, call: Call, shared: Weights) -> None:
        super().__init__(call, shared)
        ahead = np.arange(-self._REACH, self._REACH + 1)
        far = self._EXACT + np.floor(2 * np.log2(np.maximum(abs(ahead), 1) / self._EXACT))
        bands = np.where(abs(ahead) < self._EXACT, abs(ahead), np.minimum(far, self._BANDS - 1))
        width = call.tokens.width
        numbers = self._by_distance(bands + self._BANDS * (ahead > 0), _offsets(width))
        learnt = ops.transpose(call.kernels.lookup(shared["distance_embeddings"], numbers))
        learnt = ops.broadcast_to(learnt[None, :, None], (1, call.a.heads, width, 2 * width))
        self.learnt = {"distances": self._bias + ops.cast(_by_pair(learnt, width), call.dtype)}

    def _with_positions(self, query: Any, key: Any, w: Weights, block: int) -> tuple:
        return query, key, w["distances"]


class Disentangled(_Relative):
    """DeBERTa's: a token also meets an embedding of its distance to the other.

    Distances within `reach` have `span` rows to each side. If that is fewer, far ones share rows.
    `has_norm` tells whether the table is normalised.
    """

    _FIRST_SEED = 1 << 16

    @classmethod
    def shapes(cls, a: Architecture) -> Shapes:
        table = {"distance_embeddings": (2 * a.attention_options["span"], a.width)}
        return table | (norm_shapes("norm", a.width, a) if a.attention_options["has_norm"] else {})

    def __init__(self, call: Call, shared: Weights) -> None:
        super().__init__(call, shared)
        self._scale *= 3**-0.5
        span, reach = self._options["span"], self._options["reach"]
        behind = np.arange(-reach, reach + 1)
        if self._options["is_banded"]:
            half = span // 2
            growth = np.log(np.maximum(abs(behind), half) / half) / np.log((reach - 1) / half)
            far = np.sign(behind) * (np.ceil(growth * (half - 1)) + half)
            behind = np.where(abs(behind) <= half, behind, far)
        numbers, offsets = np.clip(behind + span, 0, 2 * span - 1), _offsets(call.tokens.width)
        # A query sees keys from the farthest behind it onwards, and a key sees queries so.
        self._rows = [self._by_distance(numbers, each) for each in (-offsets, offsets)]
        table = shared["distance_embeddings"]
        table = call.norm(table, shared, "norm") if self._options["has_norm"] else table
        self.learnt = {"distances": ops.cast(table, call.dtype)}

    def _with_positions(self, query: Any, key: Any, w: Weights, block: int) -> tuple:
        call, tokens = self._call, self._call.tokens
        table = call.drop(w["distances"], call.a.dropout, self._FIRST_SEED + block)
        kernels, biases = (ops.split(w[f"qkv_{each}"], 3, axis=-1) for each in ("kernel", "bias"))

        def against_distances(vectors: Any, rows: Any, layer: int) -> Any:
            met = call.kernels.dense(
                call.kernels.lookup(table, rows), kernels[layer], biases[layer]
            )
            met = ops.reshape(met * self._scale, (1, -1, tokens.heads, tokens.size))
            return _by_pair(ops.matmul(vectors, ops.transpose(met, (0, 2, 3, 1))), tokens.width)

        from_keys = ops.swapaxes(against_distances(key, self._rows[1], 0), 2, 3)
        from_queries = against_distances(query, self._rows[0], 1)
        return query, key, from_queries + from_keys + self._bias


def _offsets(width: Any) -> Any:
    return ops.arange(1 - width, width + 1, dtype="int32")


def _by_pair(by_offset: Any, width: Any) -> Any:
    """`[..., i, j]` is row i's value for the offset j - i, of those in `_offsets`.

    Reading the rows one value shorter shifts each by one, so it takes no gather:

        -1  0  1  2    ->    0  1
        -1  0  1  2         -1  0
    """
    heads = by_offset.shape[1]
    flat = ops.reshape(by_offset, (-1, heads, 2 * width * width))
    flat = flat[:, :, width - 1 : 2 * width * width - 1]
    return ops.reshape(flat, (-1, heads, width, 2 * width - 1))[:, :, :, :width]


KINDS: dict[str, type[Attention]] = {
    "plain": Attention,
    "rotary": Rotary,
    "bucketed": Bucketed,
    "disentangled": Disentangled,
}
