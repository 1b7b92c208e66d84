"""`--model package.module:function`: a model that the user's own code builds."""

from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from tfpipe.features.base import Feature
from tfpipe.models import keras_file
from tfpipe.models.network import Network, Request, in_units
from tfpipe.plumbing.errors import UserError
from tfpipe.plumbing.importing import names_function
from tfpipe.plumbing.scratch import scratch_folder

_SQUASHING = (keras.activations.softmax, keras.activations.sigmoid)


class CustomNetwork(Network):
    kind = "custom"
    reads_columns = True

    @classmethod
    def claims(cls, source: str) -> bool:
        return names_function(source)

    @classmethod
    def choose_inputs(cls, source: str, features: list[Feature], are_named: bool) -> list[Feature]:
        usable = [each for each in features if are_named or each.is_input_by_default]
        if not usable:
            raise UserError("The shards hold only labels and strings. Name the `inputs` to read.")
        return usable

    @classmethod
    def create(cls, source: str, request: Request) -> Self:
        """Calls `function(inputs, outputs)` with a `keras.Input` for each tensor."""
        inputs, width = inputs_for(request.specs()), request.width

        def outputs() -> Any:
            assert request.function
            built = request.function(inputs, width)
            logits = built(inputs) if isinstance(built, keras.Model) else built
            if tuple(getattr(logits, "shape", ()))[1:] != (width,):
                raise UserError(
                    f"{source} must return a model, or its logits, of shape [rows, {width}]."
                )
            zero = _zero_of(inputs)
            _check_gives_logits(source, inputs, logits, zero)
            may_leave_some = len(keras.tree.flatten(inputs)) > 1
            return in_units(logits + zero if may_leave_some else logits, request.heads)

        network = cls(*assemble(inputs, outputs))
        _check_opens_again(source, network)
        return network

    @classmethod
    def open(cls, folder: str, request: Request) -> Self:
        if request.has_other_heads:
            raise UserError(
                "The run in `model` predicts other classes than this target's, or in other units."
            )
        return cls(*keras_file.load(folder))


def inputs_for(specs: dict[str, Any]) -> dict[str, Any]:
    return keras.tree.map_structure(
        lambda spec: keras.Input(tuple(spec.shape[1:]), dtype=spec.dtype.name), specs
    )


def assemble(inputs: dict[str, Any], outputs: Callable[[], Any]) -> tuple[keras.Model, list]:
    """The model, and its layers that name a `dtype`."""
    # Layers that name none take this very object, which tells them from those that do.
    unnamed, earlier = keras.DTypePolicy("float32"), keras.config.dtype_policy()
    keras.config.set_dtype_policy(unnamed)
    try:
        made = outputs()
    finally:
        keras.config.set_dtype_policy(earlier)
    with keras_file.quiet_about_names():
        model = keras.Model(inputs, made)
    return model, [
        each for each in keras_file.all_layers(model) if each.dtype_policy is not unnamed
    ]


def _zero_of(inputs: dict[str, Any]) -> Any:
    """Keras 3.13 refuses a graph with an input that is not read, such as a mask. This reads all."""
    return sum(ops.sum(ops.zeros_like(each, "float32")) for each in keras.tree.flatten(inputs))


def _check_gives_logits(name: str, inputs: dict[str, Any], logits: Any, zero: Any) -> None:
    others = keras.Function(inputs, zero).operations
    steps = keras.Function(inputs, [logits, zero]).operations
    last: Any = next((each for each in reversed(steps) if each not in others), None)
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
