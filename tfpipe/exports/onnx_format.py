"""An ONNX file from token ids, pixels and numbers to predictions, with the tokenizer beside it."""

import functools
import json
import logging
import math
import os
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.exports.serving import plain_name, predictions_by_target, spec_of_column
from tfpipe.exports.transformers_format import write_tokenizer
from tfpipe.features.base import Feature
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.models.network import Network
from tfpipe.plumbing.errors import UserError, listing, require_extra
from tfpipe.runs.run import Run

_FILE, _WEIGHTS = "model.onnx", "model.onnx.data"
_OPSET = 18
_LARGE_BYTES = 1 << 20
_MOST_BYTES_INSIDE = 1_900_000_000  # Protobuf ends at 2 GB.


def write(run: Run, folder: str) -> None:
    require_extra("onnx", "tf2onnx")
    import onnx

    network, tasks = run.network(), run.tasks
    texts = [each for each in run.inputs if each.has_length]
    inlets = {each.name: _inlet(network, each, len(texts) > 1) for each in run.inputs}
    specs = [spec for own, _ in inlets.values() for spec in own]
    names = [plain_name(task.name) for task in tasks] if tasks[1:] else [tasks[0].served_as[0]]

    # tf2onnx would put all variables into one protobuf, but it leaves tensors out.
    apart = [(w, tf.identity(w.value)) for w in network.model.weights if _bytes(w) > _LARGE_BYTES]

    def serve(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        given = iter(columns)
        features = {name: read(*(next(given) for _ in own)) for name, (own, read) in inlets.items()}
        with keras.StatelessScope(apart):
            found = predictions_by_target(run, network, features).values()
        return dict(zip(names, found, strict=True))

    if len({*names, *(spec.name for spec in specs)}) < len(names) + len(specs):
        raise UserError(
            f"ONNX needs distinct names, but has {listing([*(s.name for s in specs), *names])}."
        )
    model = _convert(tf.function(serve, autograph=False), specs)
    model.graph.output.sort(key=lambda output: names.index(output.name))
    for each in (*model.graph.input, *model.graph.output):
        each.type.tensor_type.shape.dim[0].dim_param = "rows"
    for name, task in zip(names, tasks, strict=True):
        model.metadata_props.add(key=name, value=json.dumps(task.names))
    is_large = sum(map(_bytes, network.model.weights)) > _MOST_BYTES_INSIDE
    onnx.save(model, os.path.join(folder, _FILE), save_as_external_data=is_large, location=_WEIGHTS)
    for text in texts:
        if isinstance(text, Text):
            write_tokenizer(
                run, text, os.path.join(folder, plain_name(text.name) * (len(texts) > 1))
            )


def _bytes(weight: Any) -> int:
    return 4 * math.prod(weight.shape)


def _convert(function: Any, specs: list[tf.TensorSpec]) -> Any:
    import tf2onnx
    from onnx import defs, numpy_helper

    logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)  # What it cannot do is named below.
    _teach_tf2onnx()
    model, _ = tf2onnx.convert.from_function(function, specs, opset=_OPSET)
    captured = {
        inner.name: outer for outer, inner in function.get_concrete_function(*specs).graph.captures
    }
    for each in [each for each in model.graph.input if each.name in captured]:
        model.graph.initializer.append(
            numpy_helper.from_array(captured[each.name].numpy(), each.name)
        )
        model.graph.input.remove(each)
    read = {name for node in model.graph.node for name in node.input}
    if not any(each.g.node for node in model.graph.node for each in node.attribute):  # No branches.
        for each in [each for each in model.graph.initializer if each.name not in read]:
            model.graph.initializer.remove(each)  # Or the runtime warns of it.
    if unknown := sorted({node.op_type for node in model.graph.node if not defs.has(node.op_type)}):
        raise UserError(
            f"ONNX lacks the model's operations {listing(unknown)}. Use --format saved-model."
        )
    return model


@functools.cache
def _teach_tf2onnx() -> None:
    from tf2onnx import handler, utils

    @handler.tf_op("Erfc")
    class Erfc:
        """TensorFlow's GELU is made of it."""

        @classmethod
        def version_9(cls, graph: Any, node: Any, **_: Any) -> None:
            dtype = utils.map_onnx_to_numpy_type(graph.get_dtype(node.input[0]))
            one = graph.make_const(utils.make_name("one"), np.ones((), dtype))
            erf = graph.make_node("Erf", node.input[:1])
            node.type = "Sub"
            graph.replace_inputs(node, [one.output[0], erf.output[0]])


def _inlet(network: Network, feature: Feature, is_one_of_several: bool) -> tuple[list, Callable]:
    """What a caller passes for a feature, and the function that makes the model's input of it."""
    name = plain_name(feature.name)
    if feature.has_length:  # Named and typed as tokenizers give them.
        keys = [
            "input_ids",
            "attention_mask",
            *["token_type_ids"] * getattr(feature, "is_pair", False),
        ]
        specs = [
            tf.TensorSpec([None, None], tf.int64, f"{name}_" * is_one_of_several + k) for k in keys
        ]
        return specs, lambda *ids: {k: tf.cast(v, tf.int32) for k, v in zip(keys, ids, strict=True)}
    if isinstance(feature, Picture):
        spec = tf.TensorSpec([None, None, None, feature.channels], tf.uint8, name)
        return [spec], functools.partial(_fitted, feature)
    return [spec_of_column(network, feature)], tf.identity


def _fitted(picture: Picture, pixels: tf.Tensor) -> tf.Tensor:
    """`Picture.fit` as a matrix for each axis, since runtimes differ in how they resize."""
    x = tf.transpose(tf.cast(pixels, tf.float32), [0, 3, 1, 2])
    for axis in (0, 1):
        given, wanted = tf.shape(pixels)[1 + axis], picture.shape[axis]
        resized = picture.size[axis] if picture.size else given
        spare = resized - wanted
        start = tf.maximum(spare, 0) // 2 - tf.maximum(-spare, 0) // 2
        places = tf.cast(tf.range(wanted) + start, tf.float32)[:, None] + 0.5
        length, resized = tf.cast(given, tf.float32), tf.cast(resized, tf.float32)
        step = length / resized
        apart = tf.abs(tf.cast(tf.range(given), tf.float32) + 0.5 - places * step)
        weights = tf.maximum(1 - apart / tf.maximum(step, 1), 0)
        weights *= tf.cast((places > 0) & (places < resized), tf.float32)
        weights /= tf.maximum(tf.reduce_sum(weights, 1, keepdims=True), 1e-9)
        x = tf.matmul(weights, x) if axis == 0 else tf.matmul(x, weights, transpose_b=True)
    fitted = tf.cast(tf.transpose(x, [0, 2, 3, 1]) + 0.5, tf.uint8)
    return tf.reshape(fitted, [-1, *picture.shape])
