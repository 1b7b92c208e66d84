"""A small network for a table of numbers and categories."""

from typing import Any

import keras
import numpy as np
from keras import ops

_WIDTH, _DEPTH, _DROPOUT = 128, 2, 0.1


def logits_for(
    sample: dict[str, np.ndarray], classes: dict[str, int], inputs: dict[str, Any], outputs: int
) -> Any:
    """`sample` holds training rows, to scale the numbers by; `classes` counts each category's."""
    parts = [ops.one_hot(inputs[name], count) for name, count in classes.items()]
    if names := [name for name in inputs if name not in classes]:
        flat = [
            ops.reshape(ops.cast(inputs[name], "float32"), (-1, sample[name][0].size))
            for name in names
        ]
        values = np.concatenate([sample[name].reshape(len(sample[name]), -1) for name in names], 1)
        known = np.ma.masked_invalid(values.astype(np.float64))
        centre = np.ma.median(known, axis=0).filled(0)
        spread = np.abs(known - centre).mean(axis=0).filled(0)
        scale = keras.layers.Normalization(
            mean=centre.tolist(),
            variance=np.where(spread > 0, spread**2, 1).tolist(),
            dtype="float32",
        )
        scaled = scale(ops.concatenate(flat, axis=1))
        # A gap becomes the median, and a flag. The arcsinh tames outliers.
        parts += [ops.arcsinh(ops.nan_to_num(scaled)), ops.cast(ops.isnan(scaled), "float32")]
    x = ops.concatenate(parts, axis=1)
    for _ in range(_DEPTH):
        x = keras.layers.Dropout(_DROPOUT)(keras.layers.Dense(_WIDTH, activation="gelu")(x))
    return keras.layers.Dense(outputs, dtype="float32")(x)
