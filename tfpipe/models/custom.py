"""`--model package.module:function`: a model that the user's own code builds."""

import importlib
import os
import re
import sys
import warnings
from types import ModuleType
from typing import Any

import keras
import tensorflow as tf

from tfpipe.errors import UserError
from tfpipe.models.network import Network


def names_function(model: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", model))


def import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # As `python -m` has it, but the installed command does not.
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name!r}: {error}.") from None


def build(name: str, specs: dict[str, Any], outputs: int) -> Network:
    """Calls `function(inputs, outputs)` with a `keras.Input` for each tensor of `specs`."""
    module, function = name.split(":")
    if not callable(make := getattr(import_module(module), function, None)):
        raise UserError(f"The module {module!r} has no function {function!r}.")
    inputs = tf.nest.map_structure(
        lambda spec: keras.Input(tuple(spec.shape[1:]), dtype=spec.dtype.name), specs
    )
    built = make(inputs, outputs)
    logits = built(inputs) if isinstance(built, keras.Model) else built
    if tuple(getattr(logits, "shape", ()))[1:] != (outputs,):
        raise UserError(f"{name} must return a model, or its logits, of shape [rows, {outputs}].")
    # Keras asks that inputs be named after their keys, but a feature's name may not suit a layer.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return Network(keras.Model(inputs, logits))
