"""One Keras classifier for every family of text encoder."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from tfpipe.backends.kernels import Kernels
from tfpipe.models.text import attention
from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.layers import (
    ACTIVATIONS,
    Call,
    Shapes,
    Weights,
    dense_shapes,
    norm_shapes,
)

_SEEDS_PER_BLOCK, _CONVOLUTION_SEED = 3, 1 << 15


class _Part(keras.layers.Layer):
    """A layer whose weights are made at once, as zeros for a checkpoint to fill.

    A `.keras` file finds them by this class's name.
    """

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


def _embedding_shapes(a: Architecture) -> Shapes:
    rows = {
        "word": a.vocabulary_size,
        "position": a.positions * a.has_position_table,
        "type": a.token_types,
    }
    width = a.embedding_width or a.width
    tables = {f"{name}_embeddings": (count, width) for name, count in rows.items() if count}
    return tables | norm_shapes("norm", width, a)


def _block_shapes(a: Architecture, number: int) -> Shapes:
    def dense(name: str, inputs: int, outputs: int) -> Shapes:
        return dense_shapes(name, inputs, outputs, name not in a.unbiased)

    follows_a_norm = a.is_pre_norm and not number
    return {
        **dense("qkv", a.width, 3 * a.width),
        **dense("attended", a.width, a.width),
        **({} if follows_a_norm else norm_shapes("attended_norm", a.width, a)),
        **dense("inner", a.width, a.inner_width * (1 + a.is_gated)),
        **dense("outer", a.inner_width, a.width),
        **norm_shapes("outer_norm", a.width, a),
    }


def _further_shapes(a: Architecture) -> dict[str, Shapes]:
    """Of the parts that only some families have."""
    parts = {"distances": attention.KINDS[a.attention].shapes(a)}
    if a.embedding_width:
        parts["widening"] = dense_shapes("dense", a.embedding_width, a.width)
    if a.convolution:
        kernel = {"dense_kernel": (a.convolution[0], a.width, a.width), "dense_bias": (a.width,)}
        parts["convolution"] = kernel | norm_shapes("norm", a.width, a)
    if a.is_pre_norm:
        parts["last"] = norm_shapes("norm", a.width, a)
    return {name: shapes for name, shapes in parts.items() if shapes}


@keras.saving.register_keras_serializable("tfpipe")
class TextClassifier(keras.Model):
    """`{"input_ids", "attention_mask"}`, and `token_type_ids` for pairs -> float32 outputs."""

    def __init__(self, architecture: dict[str, Any], **keywords: Any) -> None:
        super().__init__(**keywords)
        self.architecture = a = Architecture(**architecture)
        self.recompute = False
        self.kernels = Kernels()
        self.seeds = keras.random.SeedGenerator()
        self.embeddings = _Part("embeddings", _embedding_shapes(a))
        self.blocks = [_Part(f"block_{n}", _block_shapes(a, n)) for n in range(a.depth)]
        self.further = {name: _Part(name, shapes) for name, shapes in _further_shapes(a).items()}
        pooler = dense_shapes("dense", a.width, a.width, "pooler" not in a.unbiased)
        self.pooler = _Part(
            "pooler", pooler | (norm_shapes("norm", a.width, a) if a.is_pre_norm else {})
        )
        self.classifier = _Part("classifier", dense_shapes("dense", a.width, a.outputs))
        self.built = True

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "architecture": dataclasses.asdict(self.architecture)}

    def parts(self) -> list[_Part]:
        return [self.embeddings, *self.blocks, *self.further.values(), self.pooler, self.classifier]

    def call(self, inputs: dict[str, Any], training: bool = False) -> Any:
        return self.outputs_and_embeddings(inputs, training)[0]

    def outputs_and_embeddings(self, inputs: dict[str, Any], training: bool = False) -> tuple:
        a, mask = self.architecture, ops.convert_to_tensor(inputs["attention_mask"])
        w = {part.name: part.read() for part in self.parts()}
        kernels = self.kernels if training else self.kernels.for_prediction()
        tokens = kernels.layout(mask, a.heads, a.width // a.heads)
        seed = self.seeds.next() if training else None
        call = Call(a, kernels, mask, tokens, self.blocks[0].compute_dtype, seed)
        pooled = _encode(call, inputs, w, self.recompute and training)
        x = ACTIVATIONS[a.head_activation](
            call.dense(ops.cast(pooled, self.pooler.compute_dtype), w["pooler"], "dense")
        )
        x = call.norm(x, w["pooler"], "norm") if a.is_pre_norm else x
        x = ops.cast(
            call.dense(call.drop(x, a.head_dropout, 1), w["classifier"], "dense"), "float32"
        )
        if a.scale:
            x = x * ops.array(a.scale, "float32") + ops.array(a.offset, "float32")
        return x, pooled


def _encode(call: Call, inputs: dict[str, Any], w: dict[str, Weights], recomputes: bool) -> Any:
    """`[rows, width]` in float32."""
    a, x = call.a, _embed(call, inputs, w)
    attend = attention.KINDS[a.attention](call, w.get("distances", {}))
    for number in range(a.depth):
        block = functools.partial(_block, call, attend, number)
        before, x = (
            x,
            (keras.remat(block) if recomputes else block)(x, w[f"block_{number}"] | attend.learnt),
        )
        if a.convolution and not number:
            x = call.norm(x + _convolve(call, before, w["convolution"]), w["convolution"], "norm")
    x = ops.cast(call.norm(x, w["last"], "norm") if a.is_pre_norm else x, "float32")
    if a.pooling == "first":
        return x
    weights = ops.cast(call.mask, "float32")[:, :, None]
    return ops.sum(call.tokens.by_row(x) * weights, axis=1) / ops.maximum(
        ops.sum(weights, axis=1), 1
    )


def _embed(call: Call, inputs: dict[str, Any], w: dict[str, Weights]) -> Any:
    a, ids, tables = call.a, ops.convert_to_tensor(inputs["input_ids"]), w["embeddings"]
    numbers = {"word_embeddings": ids}
    if a.position_pad_id is not None:
        counted = ops.cast(ids != a.position_pad_id, ids.dtype)
        numbers["position_embeddings"] = ops.cumsum(counted, axis=1) * counted + a.position_pad_id
    elif a.has_position_table:
        numbers["position_embeddings"] = ops.cumsum(ops.ones_like(ids), axis=1) - 1
    if a.token_types:  # RoBERTa has one type, whatever the tokenizer says.
        types = inputs.get("token_type_ids", ops.zeros_like(ids))
        numbers["type_embeddings"] = ops.minimum(types, a.token_types - 1)
    found = (call.kernels.lookup(tables[key], call.tokens.flatten(n)) for key, n in numbers.items())
    x = call.norm(functools.reduce(ops.add, found), tables, "norm")
    # Without norms on its way, the sum of all blocks outgrows the digits of bfloat16.
    x = call.drop(x if a.is_pre_norm else ops.cast(x, call.dtype), a.dropout, 0)
    return call.dense(x, w["widening"], "dense") if a.embedding_width else x


def _block(call: Call, attend: attention.Attention, number: int, x: Any, w: Weights) -> Any:
    a, place = call.a, 2 + _SEEDS_PER_BLOCK * number

    def read(x: Any, name: str) -> Any:
        is_due = a.is_pre_norm and f"{name}_norm_scale" in w
        return ops.cast(call.norm(x, w, f"{name}_norm") if is_due else x, call.dtype)

    def add(x: Any, inner: Any, name: str, place: int) -> Any:
        x = ops.cast(call.drop(call.dense(inner, w, name), a.dropout, place), x.dtype) + x
        return x if a.is_pre_norm else call.norm(x, w, f"{name}_norm")

    drop = functools.partial(call.drop, rate=a.attention_dropout, place=place)
    # Only the first token is read from the last block, so only it is computed there.
    if a.pooling == "first" and number == a.depth - 1:
        context = attend.of_first_tokens(read(x, "attended"), w, number, drop)
        x = call.tokens.firsts(x)
    else:
        context = attend(read(x, "attended"), w, number, drop)
    x = add(x, context, "attended", place + 1)
    activate = ACTIVATIONS[a.activation]
    if a.activation == "gelu":
        activate, w = call.kernels.gelu_between(w)
    inner = call.dense(read(x, "outer"), w, "inner")
    if a.is_gated:
        inner, gate = ops.split(inner, 2, axis=1)
        return add(x, activate(inner) * gate, "outer", place + 2)
    return add(x, activate(inner), "outer", place + 2)


def _convolve(call: Call, x: Any, w: Weights) -> Any:
    assert call.a.convolution
    (size, activation), tokens = call.a.convolution, call.tokens
    rows = tokens.by_row(x) * ops.cast(call.mask, x.dtype)[:, :, None]
    rows = ops.pad(rows, ((0, 0), (size // 2, size // 2), (0, 0)))
    near = ops.concatenate([rows[:, n : n + tokens.width] for n in range(size)], axis=2)
    kernel = ops.reshape(w["dense_kernel"], (-1, call.a.width))
    found = call.kernels.dense(tokens.flatten(near), kernel, w["dense_bias"])
    return ACTIVATIONS[activation](call.drop(found, call.a.dropout, _CONVOLUTION_SEED))
