"""`tfpipe export`: a run's model for use elsewhere."""

import functools
import json
import os
import re
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpipe import storage
from tfpipe.arguments import checked
from tfpipe.errors import UserError, check_choice
from tfpipe.features.base import Feature
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.features.tokens import Tokens
from tfpipe.models import hub
from tfpipe.models.keras_file import KERAS_FILE
from tfpipe.models.network import Network
from tfpipe.tokenizer.bundle import FACTS, read_bundle
from tfpipe.trainer import files
from tfpipe.trainer.run import MODEL, Run


@checked
def export(run: storage.PathLike, output: storage.PathLike, *, format: str) -> None:
    """Writes the run's model into the new or empty folder `output`."""
    writers = {"saved-model": _saved_model, "keras": _keras, "transformers": _transformers}
    check_choice("format", format, writers)
    opened = Run.open(run)
    with files.new_folder(storage.absolute(output), "the export") as folder:
        writers[format](opened, folder)


def _keras(run: Run, folder: str) -> None:
    run.network().model.save(os.path.join(folder, KERAS_FILE))


def _transformers(run: Run, folder: str) -> None:
    if run.model_kind != "text":
        raise UserError("Only text models have a transformers form. Use --format keras.")
    with files.readable(run.path(MODEL)) as model:
        if hub.read_json(os.path.join(model, hub.CONFIG)).get("tfpipe_pooling") == "mean":
            raise UserError(
                "transformers' classifiers read the first token, but this run pools by mean. "
                "Use --format saved-model or keras."
            )
        files.copy_folder(model, folder)
    (feature,) = run.inputs
    if isinstance(feature, Text) and feature.stored_in:
        with files.readable(run.path(feature.stored_in)) as tokenizer:
            bundle = read_bundle(tokenizer)
        for name in bundle.keys() - {FACTS}:
            content = bundle[name]
            if name == "tokenizer_config.json":  # So that `truncation=True` cuts as training did.
                side = "left" if feature.truncate == "tail" else "right"
                cut = {"model_max_length": feature.max_length, "truncation_side": side}
                content = storage.to_json(json.loads(content) | cut)
            files.write(storage.join(folder, name), content)


def _saved_model(run: Run, folder: str) -> None:
    """`serve` takes the inputs in order, and the default signature takes them by name."""
    network = run.network()
    module = tf.Module()
    module.weights = [weight.value for weight in network.model.weights]
    inlets = {feature.name: _inlet(run, network, feature) for feature in run.inputs}
    module.tables = [read for _, read in inlets.values() if isinstance(read, tf.Module)]

    def serve(*columns: tf.Tensor) -> tf.Tensor:
        given = iter(columns)
        features = {
            name: read(*(next(given) for _ in specs)) for name, (specs, read) in inlets.items()
        }
        logits = network.model(network.prepare(features))
        return tf.sigmoid(logits) if run.task.is_multilabel else tf.nn.softmax(logits)

    def named(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"probabilities": module.serve(*columns), "classes": tf.constant(run.task.classes)}

    all_specs = [spec for specs, _ in inlets.values() for spec in specs]
    module.serve = tf.function(serve, input_signature=all_specs, autograph=False)
    signature = tf.function(named, input_signature=all_specs, autograph=False)
    tf.saved_model.save(module, folder, signatures=signature)


def _inlet(run: Run, network: Network, feature: Feature) -> tuple[list[tf.TensorSpec], Callable]:
    """What a caller passes for a feature, and the function that makes the model's input of it."""

    def spec(shape: Any, dtype: Any, name: str = feature.name) -> tf.TensorSpec:
        return tf.TensorSpec(shape, dtype, re.sub(r"\W", "_", name, flags=re.ASCII))

    if isinstance(feature, Text) and feature.stored_in:
        from tfpipe.models.graph_tokenizer import GraphTokenizer

        with files.readable(run.path(feature.stored_in)) as folder:
            tokenizer = GraphTokenizer(feature, read_bundle(folder))
        names = feature.columns if feature.is_pair else [feature.name]
        return [spec([None], tf.string, name) for name in names], tokenizer
    if isinstance(feature, Picture):
        fitted = tf.TensorSpec(feature.shape, tf.uint8)
        fit_all = functools.partial(tf.map_fn, feature.fit, fn_output_signature=fitted)
        return [spec([None, None, None, feature.channels], tf.uint8)], fit_all
    if isinstance(feature, Tokens):
        return [spec([None, None], tf.int32)], feature.with_mask
    tensor = network.model.input[feature.name]
    return [spec(tensor.shape, tensor.dtype)], tf.identity
