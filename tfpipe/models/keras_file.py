"""A Keras model in a run: stored as its author built it, with what Keras's file leaves out."""

import json
import os
import warnings
from contextlib import ExitStack

import keras

from tfpipe.models import keras_versions
from tfpipe.plumbing.errors import UserError
from tfpipe.plumbing.scratch import scratch_folder

KERAS_FILE = "model.keras"

_LAYERS_FILE = "layers.json"


def all_layers(model: keras.Layer) -> list[keras.Layer]:
    """Itself first. Keras has no public way to the layers within a plain layer."""
    return list(model._flatten_layers())


def quiet_about_names() -> warnings.catch_warnings:
    """Keras wants inputs named after their keys, but a feature's name may suit no layer."""
    return warnings.catch_warnings(action="ignore", category=UserWarning)


def save(model: keras.Model, own_precision: list[keras.Layer], folder: str) -> None:
    """Keras does not store single weights, or a layer's inner layers, as frozen."""
    model.save(os.path.join(folder, KERAS_FILE))
    layers = all_layers(model)
    notes = {
        "own_precision": [n for n, layer in enumerate(layers) if layer in own_precision],
        "frozen": [n for n, layer in enumerate(layers) if not layer.trainable],
        "fixed_weights": [n for n, weight in enumerate(model.weights) if not weight.trainable],
    }
    with open(os.path.join(folder, _LAYERS_FILE), "w", encoding="utf-8") as file:
        json.dump(notes, file)


def load(folder: str) -> tuple[keras.Model, list[keras.Layer]]:
    """The model, and the layers that have a precision of their own.

    Keras's safe mode runs no stored code, and imports only Keras's own packages.
    """
    newer = None
    try:
        with quiet_about_names(), ExitStack() as stack:
            if newer := keras_versions.newer_writer(path := os.path.join(folder, KERAS_FILE)):
                path = keras_versions.without_new_options(
                    path, stack.enter_context(scratch_folder(None))
                )
            model = keras.saving.load_model(path, compile=False)
    except (TypeError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0][:200]
        advice = f" Keras {newer} saved it, so this older one may need an upgrade." if newer else ""
        raise UserError(
            f"Cannot load the run's model ({reason}). Layers and functions of your own must be "
            "registered with `keras.saving.register_keras_serializable`, and then imported with "
            f"--import package.module. A Lambda cannot hold a `lambda`.{advice}"
        ) from None
    if not os.path.exists(path := os.path.join(folder, _LAYERS_FILE)):  # Run format 1.
        return model, []
    with open(path, encoding="utf-8") as file:
        notes = json.load(file)
    layers, frozen = all_layers(model), set(notes["frozen"])
    for number, layer in enumerate(layers):  # Outer layers first, since each sets all within it.
        layer.trainable = number not in frozen
    weights = model.weights
    for number in notes["fixed_weights"]:
        weights[number].trainable = False
    return model, [layers[number] for number in notes["own_precision"]]
