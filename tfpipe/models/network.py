"""The one interface of models: how each is chosen, built, tuned, stored and opened again."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import keras
import numpy as np
from keras import ops

from tfpipe.backends.base import Backend
from tfpipe.backends.kernels import Kernels
from tfpipe.features.base import Feature
from tfpipe.models import keras_file
from tfpipe.models.keras_file import all_layers
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.recipe import Recipe
from tfpipe.tasks.base import Head, along_outputs

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


@dataclass(frozen=True)
class TokenUsage:
    ids: np.ndarray
    longest: int


@dataclass(frozen=True, kw_only=True)
class Request:
    """What a network is wanted for. To open a finished run, the first three suffice."""

    inputs: list[Feature]
    heads: list[Head]
    token_usage: Callable[[str], TokenUsage | None] = lambda _: None
    """By feature, of the shards that it will read."""
    has_other_heads: bool = False
    """Than the run that it is opened from."""
    pooling: str | None = None
    seed: int = 0
    function: Callable | None = None
    """The user's, which builds the model."""
    specs: Callable[[], dict[str, Any]] = field(default=dict)
    """By input, its tensors' `shape` and `dtype`."""
    sample: Callable[[], dict[str, np.ndarray]] = field(default=dict)
    """Training rows of the inputs that are columns."""

    @property
    def width(self) -> int:
        return sum(len(head.names) for head in self.heads)


def in_units(raw: Any, heads: Sequence[Head], shifts: bool = True) -> Any:
    """The last layer of a functional model, if any head is scaled."""
    scale, offset = along_outputs(heads, "scale"), along_outputs(heads, "offset") * shifts
    if (scale == 1).all() and not offset.any():
        return raw
    return keras.layers.Rescaling(scale.tolist(), offset.tolist(), dtype="float32")(raw)


def _own_weights(layer: keras.Layer) -> list:
    inner = {id(weight) for each in all_layers(layer)[1:] for weight in each.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def layers_with_weights(model: keras.Model) -> list[keras.Layer]:
    """Those that `freeze_layers` counts: with weights of their own that could be trained."""
    return [
        layer
        for layer in all_layers(model)
        if any(weight.trainable or not layer.trainable for weight in _own_weights(layer))
    ]


class Network:
    """Any Keras model from features to its heads' outputs. `registry.py` lists the kinds."""

    kind: ClassVar[str]
    """What a run notes, to open it again."""
    reads_columns: ClassVar[bool] = False
    """Whether it takes numbers and labels itself."""
    learns_in_an_epoch: ClassVar[bool] = False
    """Whether one balanced epoch of a rare class has been found to do as well as more."""
    always_frozen: ClassVar[tuple[type[keras.Layer], ...]] = ()
    default_learning_rate = 1e-3

    def __init__(
        self,
        model: keras.Model,
        own_precision: Sequence[keras.Layer] = (),
        new_weights: Sequence[Any] = (),
    ) -> None:
        """`own_precision` are the layers that were given a `dtype`, which they keep."""
        self.model, self._own_precision = model, list(own_precision)
        for layer in all_layers(model):
            if isinstance(layer, self.always_frozen):
                layer.trainable = False
        self._changes: list[tuple[Any, str, Any, Any]] = []
        """Layer or weight, attribute, and its value as built and in this run."""
        self.new_weights = list(new_weights)
        """Those that are untrained, beside pretrained ones."""

    @classmethod
    def claims(cls, source: str) -> bool:
        """Whether `--model` names one of this kind."""
        raise NotImplementedError

    @classmethod
    def choose_inputs(cls, source: str, features: list[Feature], are_named: bool) -> list[Feature]:
        """Those that it will read, of the features that are no targets, or that the user named."""
        raise NotImplementedError

    @classmethod
    def create(cls, source: str, request: Request) -> Self:
        raise NotImplementedError

    @classmethod
    def open(cls, folder: str, request: Request) -> Self:
        """From what `save` wrote."""
        raise NotImplementedError

    @classmethod
    def default_epochs(cls, steps_per_epoch: float) -> int:
        return 3

    def __call__(self, features: dict[str, Any], training: bool = False) -> Any:
        """Float32 outputs for a batch of its features, by name."""
        return ops.cast(self.model(self.model_input(features), training=training), "float32")

    def outputs_and_embeddings(self, features: dict[str, Any]) -> tuple[Any, Any]:
        """An embedding is what the head reads. Here that is the last dense layer to run."""
        read: list[Any] = []

        def noting(call: Callable, inputs: Any, **keywords: Any) -> Any:
            read.extend([inputs] * (len(inputs.shape) == 2))
            return call(inputs, **keywords)

        layers = [each for each in all_layers(self.model) if isinstance(each, keras.layers.Dense)]
        for layer in layers:
            layer.call = functools.partial(noting, layer.call)
        try:
            outputs = self(features)
        finally:
            for layer in layers:
                del layer.call
        if not read:
            raise UserError("This model has no embeddings, since it does not end in a Dense layer.")
        return outputs, ops.cast(read[-1], "float32")

    def hold_weights(self) -> None:
        """They will not change again, which may spare each batch some work."""

    def model_input(self, features: dict[str, Any]) -> Any:
        """A model of one feature may take that as it is."""
        return features if isinstance(self.model.input, dict) else next(iter(features.values()))

    def run_on(self, backend: Backend) -> Backend:
        """Sets its precision and kernels. The result is the back end to use for it."""
        backend = backend.for_layers(all_layers(self.model))
        self.configure(backend.precision, backend.kernels)
        return backend

    def configure(self, precision: str, kernels: Kernels) -> None:
        for layer in all_layers(self.model):
            if layer not in self._own_precision:
                self._change(layer, "dtype_policy", _POLICIES[precision])

    def dtypes_read(self) -> dict[int, str]:
        """By a weight's `id`: bfloat16 for the matrices of layers that compute in it.

        A user's own layer might read its weights in full.
        """
        return {
            id(weight): "bfloat16"
            if layer.compute_dtype == "bfloat16"
            and len(weight.shape) > 1
            and type(layer).__module__.startswith(("keras.", "keras_hub.", "tfpipe."))
            else weight.dtype
            for layer in all_layers(self.model)
            for weight in _own_weights(layer)
        }

    def bytes_per_token(self, width: int) -> int | None:
        """Of what a step keeps for its backward pass, in batches so wide. None if not known."""
        return None

    def tune(self, recipe: Recipe) -> None:
        for option in ("pooling", "gradient_checkpointing"):
            if getattr(recipe, option):
                raise UserError(f"`{option}` works for the text encoder only.")
        frozen = (
            layers_with_weights(self.model)[: recipe.freeze_layers] if recipe.freeze_layers else []
        )
        for layer in frozen:
            for inner in [*layer.weights, *reversed(all_layers(layer))]:
                self._change(inner, "trainable", False)
        for layer in all_layers(self.model):
            if isinstance(layer, keras.layers.BatchNormalization):
                self._change(layer, "synchronized", True)
            if recipe.dropout is not None and isinstance(layer, keras.layers.Dropout):
                self._change(layer, "rate", recipe.dropout)

    def _change(self, layer: Any, attribute: str, value: Any) -> None:
        self._changes.append((layer, attribute, getattr(layer, attribute), value))
        setattr(layer, attribute, value)

    def save(self, folder: str) -> None:
        """Into a local folder, without this run's changes: a later stage makes its own."""
        for layer, attribute, as_built, _ in reversed(self._changes):
            setattr(layer, attribute, as_built)
        try:
            keras_file.save(self.model, self._own_precision, folder)
        finally:
            for layer, attribute, _, value in self._changes:
                setattr(layer, attribute, value)


def only_input(
    source: str, what: str, fitting: list[Feature], given: list[Feature]
) -> list[Feature]:
    """For a model of one feature."""
    if len(fitting) != 1 or len(given) > 1:
        raise UserError(
            f"{source!r} reads one {what} feature, but there are "
            f"{listing(each.name for each in given or fitting)}. Name one with --inputs."
        )
    return fitting
