"""What the exports that are a graph share: the names and types of inputs, and the predictions."""

import re
from typing import Any

import tensorflow as tf

from tfpipe.features.base import Feature
from tfpipe.models.network import Network
from tfpipe.runs.run import Run
from tfpipe.tasks import with_places


def plain_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def spec_of_column(network: Network, feature: Feature) -> tf.TensorSpec:
    tensor = getattr(network.model, "side", network.model).input[feature.name]
    return tf.TensorSpec(tensor.shape, tensor.dtype, plain_name(feature.name))


def predictions_by_target(run: Run, network: Network, features: dict[str, Any]) -> dict[str, Any]:
    outputs = network(features)
    return {task.name: task.activate(outputs[:, place]) for task, place in with_places(run.tasks)}
