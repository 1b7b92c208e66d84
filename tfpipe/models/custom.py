"""`--model package.module:function`: a model that the user's own code builds."""

import importlib
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UserError
from tfpipe.models import keras_file
from tfpipe.models.network import Network
from tfpipe.scratch import scratch_folder

_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)


def import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # As `python -m` has it, but the installed command does not.
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name!r}: {error}.") from None


def find_function(name: str) -> Callable:
    module, function = name.split(":")
    if not callable(make := getattr(import_module(module), function, None)):
        raise UserError(f"The module {module!r} has no function {function!r}.")
    return make


def build(name: str, make: Callable, specs: dict[str, Any], outputs: int) -> Network:
    """Calls `make(inputs, outputs)` with a `keras.Input` for each tensor of `specs`."""
    inputs = tf.nest.map_structure(
        lambda spec: keras.Input(tuple(spec.shape[1:]), dtype=spec.dtype.name), specs
    )
    # Layers that name no dtype take this very object, which tells them from those that do.
    unnamed, earlier = keras.DTypePolicy("float32"), keras.config.dtype_policy()
    keras.config.set_dtype_policy(unnamed)
    try:
        built = make(inputs, outputs)
        logits = built(inputs) if isinstance(built, keras.Model) else built
    finally:
        keras.config.set_dtype_policy(earlier)
    if tuple(getattr(logits, "shape", ()))[1:] != (outputs,):
        raise UserError(f"{name} must return a model, or its logits, of shape [rows, {outputs}].")
    with keras_file.quiet_about_names():
        model = keras.Model(inputs, logits)
    own = [each for each in keras_file.all_layers(model) if each.dtype_policy is not unnamed]
    network = Network(model, own)
    _check_gives_logits(name, model)
    _check_opens_again(name, network)
    return network


def _check_gives_logits(name: str, model: keras.Model) -> None:
    last: Any = model
    while isinstance(last, keras.Function | keras.Sequential):
        last = last.operations[-1] if isinstance(last, keras.Function) else last.layers[-1]
    if (
        type(last).__name__ in ("Softmax", "Sigmoid")
        or getattr(last, "activation", None) in _SQUASHING
    ):
        raise UserError(
            f"{name} must return logits, but its last layer makes probabilities of them. "
            "Remove the softmax or sigmoid."
        )


def _check_opens_again(name: str, network: Network) -> None:
    with scratch_folder(None) as folder:
        try:
            network.save(folder)
            keras_file.load(folder)
        except (UserError, NotImplementedError, TypeError) as error:
            raise UserError(f"A run of {name} could never be opened again. {error}") from None
