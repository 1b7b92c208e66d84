"""A SavedModel from raw inputs to predictions."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpipe.exports.serving import plain_name, predictions_by_target, spec_of_column
from tfpipe.features.base import Feature
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.features.tokens import Tokens
from tfpipe.models.network import Network
from tfpipe.runs.run import Run
from tfpipe.tokenizer.bundle import read_bundle


def write(run: Run, folder: str) -> None:
    """`serve` takes the inputs in order, and the default signature takes them by name."""
    network, tasks = run.network(), run.tasks
    module = tf.Module()
    module.weights = [weight.value for weight in network.model.weights]
    inlets = {feature.name: _inlet(run, network, feature) for feature in run.inputs}
    module.tables = [read for _, read in inlets.values() if isinstance(read, tf.Module)]

    def serve(*columns: tf.Tensor) -> Any:
        given = iter(columns)
        features = {
            name: read(*(next(given) for _ in specs)) for name, (specs, read) in inlets.items()
        }
        found = predictions_by_target(run, network, features)
        return found if len(tasks) > 1 else found[tasks[0].name]

    def named(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        if len(tasks) > 1:
            return module.serve(*columns)
        values, names = tasks[0].served_as
        return {values: module.serve(*columns), names: tf.constant(tasks[0].names)}

    all_specs = [spec for specs, _ in inlets.values() for spec in specs]
    module.serve = tf.function(serve, input_signature=all_specs, autograph=False)
    signature = tf.function(named, input_signature=all_specs, autograph=False)
    tf.saved_model.save(module, folder, signatures=signature)


def _inlet(run: Run, network: Network, feature: Feature) -> tuple[list[tf.TensorSpec], Callable]:
    """What a caller passes for a feature, and the function that makes the model's input of it."""

    def spec(shape: Any, dtype: Any, name: str = feature.name) -> tf.TensorSpec:
        return tf.TensorSpec(shape, dtype, plain_name(name))

    if isinstance(feature, Text) and feature.stored_in:
        from tfpipe.exports.graph_tokenizer import GraphTokenizer

        tokenizer = GraphTokenizer(feature, read_bundle(run.path(feature.stored_in)))
        names = feature.columns if feature.is_pair else [feature.name]
        return [spec([None], tf.string, name) for name in names], tokenizer
    if isinstance(feature, Picture):
        fitted = tf.TensorSpec(feature.shape, tf.uint8)
        fit_all = functools.partial(tf.map_fn, feature.fit, fn_output_signature=fitted)
        return [spec([None, None, None, feature.channels], tf.uint8)], fit_all
    if isinstance(feature, Tokens):
        return [spec([None, None], tf.int32)], feature.with_mask
    return [spec_of_column(network, feature)], tf.identity
