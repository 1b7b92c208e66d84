"""The start of a vision transformer, for pictures of any size."""

from typing import Any

import keras
import numpy as np
from keras import ops

_CUBIC = -0.75  # PyTorch's, which the checkpoints were meant for. TensorFlow's and JAX's differ.


@keras.saving.register_keras_serializable("tfpipe")
class PatchTokens(keras.layers.Layer):
    """A grid of patches -> the class token, and then the patches, each with its position."""

    def build(self, shape: tuple) -> None:
        _, rows, columns, width = shape
        self.first = self.add_weight((1, 1, width), "zeros", name="class_embedding")
        self.positions = self.add_weight((1 + rows * columns, width), "zeros", name="embeddings")

    def call(self, grid: Any) -> Any:
        patches = ops.reshape(grid, (-1, grid.shape[1] * grid.shape[2], grid.shape[3]))
        first = ops.zeros_like(patches[:, :1]) + self.first
        return ops.concatenate([first, patches], axis=1) + self.positions


def stretched(positions: np.ndarray, rows: int, columns: int) -> np.ndarray:
    """Those of a class token and a square grid, for another grid."""
    side = round((len(positions) - 1) ** 0.5)
    grid = positions[1:].reshape(side, side, -1)
    grid = np.einsum(
        "ri,ijw,cj->rcw", _cubic(side, rows), grid, _cubic(side, columns), optimize=True
    )
    return np.concatenate([positions[:1], grid.reshape(rows * columns, -1)], dtype=np.float32)


def _cubic(given: int, wanted: int) -> np.ndarray:
    """`[wanted, given]`. Past the ends, the end value repeats."""
    places = (np.arange(wanted)[:, None] + 0.5) * given / wanted - 0.5
    near = np.floor(places) + np.arange(-1, 3)
    d, a = abs(places - near), _CUBIC
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d**2 + 1, a * (((d - 5) * d + 8) * d - 4))
    return np.einsum("wn,wng->wg", weights, np.eye(given)[near.clip(0, given - 1).astype(int)])
