"""One Keras classifier for BERT, RoBERTa, XLM-R and DistilBERT."""

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
from keras import ops

from tfpipe.backends.kernels import Kernels, Padded

ACTIVATIONS = {
    "gelu": functools.partial(ops.gelu, approximate=False),
    "gelu_new": functools.partial(ops.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(ops.gelu, approximate=True),
    "relu": ops.relu,
    "tanh": ops.tanh,
}
_SEEDS_PER_BLOCK = 3
_MASKED = -30_000.0  # Far enough for softmax, and finite in float16.


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary_size: int
    width: int
    depth: int
    heads: int
    inner_width: int
    positions: int
    token_types: int
    position_pad_id: int | None
    """RoBERTa numbers the tokens other than this one, starting just after it."""
    activation: str
    epsilon: float
    dropout: float
    attention_dropout: float
    head_dropout: float
    head_activation: str
    outputs: int
    pooling: str = "first"
    scale: Sequence[float] = ()
    """With `offset`, it puts each output into its target's units."""
    offset: Sequence[float] = ()

    @property
    def longest_input(self) -> int:
        return self.positions - (0 if self.position_pad_id is None else self.position_pad_id + 1)


class _Part(keras.layers.Layer):
    """A layer whose weights are made at once, as zeros for a checkpoint to fill."""

    def __init__(self, name: str, **shapes: tuple[int, ...]) -> None:
        super().__init__(name=name)
        self.w = {
            key: self.add_weight(shape=shape, initializer="zeros", name=key, autocast=False)
            for key, shape in shapes.items()
        }
        self.built = True

    def read(self) -> dict[str, Any]:
        """In the precision to compute in; norms stay in float32."""
        return {
            key: ops.cast(weight.value, "float32" if "norm" in key else self.compute_dtype)
            for key, weight in self.w.items()
        }


def _dense_shapes(name: str, inputs: int, outputs: int) -> dict[str, tuple[int, ...]]:
    return {f"{name}_kernel": (inputs, outputs), f"{name}_bias": (outputs,)}


def _norm_shapes(name: str, width: int) -> dict[str, tuple[int, ...]]:
    return {f"{name}_scale": (width,), f"{name}_bias": (width,)}


@keras.saving.register_keras_serializable("tfpipe")
class TextClassifier(keras.Model):
    """`{"input_ids", "attention_mask"}`, and `token_type_ids` for pairs -> float32 outputs."""

    def __init__(self, architecture: dict[str, Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.architecture = a = Architecture(**architecture)
        self.recompute = False
        self.kernels = Kernels()
        self.seeds = keras.random.SeedGenerator()
        self.embeddings = _Part(
            "embeddings",
            word_embeddings=(a.vocabulary_size, a.width),
            position_embeddings=(a.positions, a.width),
            **({"type_embeddings": (a.token_types, a.width)} if a.token_types else {}),
            **_norm_shapes("norm", a.width),
        )
        self.blocks = [
            _Part(
                f"block_{number}",
                **_dense_shapes("qkv", a.width, 3 * a.width),
                **_dense_shapes("attended", a.width, a.width),
                **_norm_shapes("attended_norm", a.width),
                **_dense_shapes("inner", a.width, a.inner_width),
                **_dense_shapes("outer", a.inner_width, a.width),
                **_norm_shapes("outer_norm", a.width),
            )
            for number in range(a.depth)
        ]
        self.pooler = _Part("pooler", **_dense_shapes("dense", a.width, a.width))
        self.classifier = _Part("classifier", **_dense_shapes("dense", a.width, a.outputs))
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": dataclasses.asdict(self.architecture)}

    def call(self, inputs: dict[str, Any], training: bool = False) -> Any:
        a = self.architecture
        seed = self.seeds.next() if training else None

        def drop(x: Any, rate: float, place: int) -> Any:
            if seed is None or not rate:
                return x
            return self.kernels.dropout(x, rate, seed + ops.array([place, 0], seed.dtype))

        mask = inputs["attention_mask"]
        tokens = self.kernels.layout(mask, a.heads, a.width // a.heads)
        bias = ops.cast(1 - mask, self.compute_dtype)[:, None, None, :] * _MASKED
        x = drop(self._embed(inputs, tokens), a.dropout, 0)
        for number, part in enumerate(self.blocks):
            block = functools.partial(self._block, tokens, bias, drop, training, number)
            x = (keras.remat(block) if self.recompute and training else block)(x, part.read())
        if a.pooling == "mean":
            weights = ops.cast(mask, "float32")[:, :, None]
            total = ops.sum(ops.cast(tokens.by_row(x), "float32") * weights, axis=1)
            x = ops.cast(total / ops.maximum(ops.sum(weights, axis=1), 1), self.compute_dtype)
        x = ACTIVATIONS[a.head_activation](self._dense(x, self.pooler.read(), "dense"))
        x = ops.cast(drop(x, a.head_dropout, 1), self.classifier.compute_dtype)
        x = ops.cast(self._dense(x, self.classifier.read(), "dense"), "float32")
        return x * ops.array(a.scale, "float32") + ops.array(a.offset, "float32") if a.scale else x

    def _dense(self, x: Any, w: dict[str, Any], name: str) -> Any:
        return self.kernels.dense(x, w[f"{name}_kernel"], w[f"{name}_bias"])

    def _norm(self, x: Any, w: dict[str, Any], name: str) -> Any:
        scale, bias = w[f"{name}_scale"], w[f"{name}_bias"]
        return self.kernels.layer_norm(x, scale, bias, self.architecture.epsilon)

    def _embed(self, inputs: dict[str, Any], tokens: Padded) -> Any:
        a, ids = self.architecture, ops.convert_to_tensor(inputs["input_ids"])
        if a.position_pad_id is None:
            positions = ops.cumsum(ops.ones_like(ids), axis=1) - 1
        else:
            counted = ops.cast(ids != a.position_pad_id, ids.dtype)
            positions = ops.cumsum(counted, axis=1) * counted + a.position_pad_id
        numbers = {"word_embeddings": ids, "position_embeddings": positions}
        if a.token_types:  # RoBERTa has one type, whatever the tokenizer says.
            types = inputs.get("token_type_ids", ops.zeros_like(ids))
            numbers["type_embeddings"] = ops.minimum(types, a.token_types - 1)
        # Looked up before any cast, which would copy the whole table.
        w = {key: weight.value for key, weight in self.embeddings.w.items()}
        found = (self.kernels.lookup(w[key], tokens.flatten(n)) for key, n in numbers.items())
        return ops.cast(self._norm(functools.reduce(ops.add, found), w, "norm"), self.compute_dtype)

    def _block(
        self,
        tokens: Padded,
        bias: Any,
        drop: Any,
        training: bool,
        number: int,
        x: Any,
        w: dict[str, Any],
    ) -> Any:
        a, place = self.architecture, 2 + _SEEDS_PER_BLOCK * number
        query, key, value = tokens.split_heads(self._dense(x, w, "qkv"))
        # Only the first token is read from the last block, so only it is computed there.
        first_only = a.pooling == "first" and number == a.depth - 1
        if first_only:
            query, x = query[:, :, :1], tokens.firsts(x)
        scores = self.kernels.scores(query * tokens.size**-0.5, key) + bias
        context = ops.matmul(drop(ops.softmax(scores), a.attention_dropout, place), value)
        context = ops.reshape(context, (-1, a.width)) if first_only else tokens.join_heads(context)

        def add_and_norm(x: Any, inner: Any, name: str, place: int) -> Any:
            x = x + drop(self._dense(inner, w, name), a.dropout, place)
            return self._norm(x, w, f"{name}_norm")

        x = add_and_norm(x, context, "attended", place + 1)
        activate = ACTIVATIONS[a.activation]
        if a.activation == "gelu":
            activate, w = self.kernels.gelu_between(w, training)
        return add_and_norm(x, activate(self._dense(x, w, "inner")), "outer", place + 2)
