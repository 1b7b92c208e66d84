"""A small network for a table of numbers and categories."""

from dataclasses import replace
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from tfpipe.features.base import Feature
from tfpipe.models.custom import CustomNetwork
from tfpipe.models.network import Request
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.recipe import TABLE_MODEL

_WIDTH, _DEPTH, _DROPOUT = 128, 2, 0.1
_UPDATES, _FEWEST_EPOCHS, _MOST_EPOCHS = 2000, 3, 40


class TableNetwork(CustomNetwork):
    @classmethod
    def claims(cls, source: str) -> bool:
        return source == TABLE_MODEL

    @classmethod
    def create(cls, source: str, request: Request) -> Self:
        if unfit := [each.name for each in request.inputs if not each.is_column]:
            raise UserError(f"{TABLE_MODEL} reads numbers and labels, not {listing(unfit)}.")

        def function(inputs: dict[str, Any], outputs: int) -> Any:
            return layers(encoded(request.inputs, request.sample(), inputs), outputs)

        return super().create(source, replace(request, function=function))

    @classmethod
    def default_epochs(cls, steps_per_epoch: float) -> int:
        """It starts from nothing, and its updates are cheap."""
        return min(max(_FEWEST_EPOCHS, int(_UPDATES / steps_per_epoch)), _MOST_EPOCHS)


def encoded(columns: list[Feature], sample: dict[str, np.ndarray], inputs: dict[str, Any]) -> Any:
    """`sample` holds training rows, to scale the numbers by."""
    classes = {each.name: len(each.stratum_names) for each in columns if each.role == "class"}
    parts = [ops.one_hot(inputs[name], count) for name, count in classes.items()]
    if names := [each.name for each in columns if each.name not in classes]:
        flat = [
            ops.reshape(ops.cast(inputs[name], "float32"), (-1, sample[name][0].size))
            for name in names
        ]
        values = np.concatenate([sample[name].reshape(len(sample[name]), -1) for name in names], 1)
        known = np.ma.masked_invalid(values.astype(np.float64))
        centre = np.ma.median(known, axis=0).filled(0)
        spread = np.ma.filled(np.abs(known - centre).mean(axis=0), 0)
        scale = keras.layers.Normalization(
            mean=centre.tolist(),
            variance=np.where(spread > 0, spread**2, 1).tolist(),
            dtype="float32",
        )
        scaled = scale(ops.concatenate(flat, axis=1))
        # A gap becomes the median, and a flag. The arcsinh tames outliers.
        parts += [ops.arcsinh(ops.nan_to_num(scaled)), ops.cast(ops.isnan(scaled), "float32")]
    return ops.concatenate(parts, axis=1)


def layers(x: Any, outputs: int, last_initializer: str = "glorot_uniform") -> Any:
    for _ in range(_DEPTH):
        x = keras.layers.Dropout(_DROPOUT)(keras.layers.Dense(_WIDTH, activation="gelu")(x))
    return keras.layers.Dense(outputs, kernel_initializer=last_initializer, dtype="float32")(x)
