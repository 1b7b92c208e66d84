"""A pretrained image backbone from KerasHub, with its own normalisation and a new head."""

import os
from typing import Any

import keras
import numpy as np

from tfpipe.errors import UserError, require_extra
from tfpipe.models import hub
from tfpipe.models.keras_file import all_layers
from tfpipe.models.network import Network

_PREPROCESSOR = "preprocessor_config.json"
_HEAD = "classifier"


class ImageNetwork(Network):
    def __init__(self, model: keras.Model, head: keras.Layer | None = None) -> None:
        super().__init__(model, head=head)
        for layer in filter(_is_batch_norm, all_layers(model)):
            # Frozen statistics depend neither on the replica count nor on filler rows.
            layer.trainable = False

    @property
    def default_learning_rate(self) -> float:  # type: ignore[override]
        has_batch_norm = any(map(_is_batch_norm, all_layers(self.model)))
        return 5e-4 if has_batch_norm else 5e-5


def _is_batch_norm(layer: keras.Layer) -> bool:
    return isinstance(layer, keras.layers.BatchNormalization)


def from_checkpoint(source: str, shape: tuple[int, ...], outputs: int) -> ImageNetwork:
    require_extra("vision", "keras_hub")
    import keras_hub

    if shape[-1] not in (1, 3):
        raise UserError(f"Pretrained backbones take one window or three, not {shape[-1]}.")
    config = hub.read_json(hub.need_file(source, hub.CONFIG))
    mean, deviation = _normalisation(source, config)
    try:
        folder = os.path.dirname(hub.need_file(source, hub.WEIGHTS))
        backbone = keras_hub.models.Backbone.from_preset(folder)
    except ValueError as error:
        raise UserError(f"KerasHub cannot load {source!r}: {str(error)[:200]}") from None
    sides = backbone.input_shape[1:3]
    if sides[0] is not None and sides != shape[:2]:
        raise UserError(
            f"{source!r} takes {sides} pixels. Set the feature's `size` to {list(sides)}."
        )

    pixels = keras.Input(shape, dtype="uint8")
    x = pixels if shape[-1] == 3 else keras.layers.Concatenate()([pixels] * 3)
    x = keras.layers.Rescaling((1 / 255 / deviation).tolist(), (-mean / deviation).tolist())(x)
    x = backbone(x)
    x = keras.layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x[:, 0]
    return _with_head(pixels, x, outputs)


def with_new_head(model: keras.Model, outputs: int) -> ImageNetwork:
    return _with_head(model.input, model.get_layer(_HEAD).input, outputs)


def _with_head(pixels: Any, pooled: Any, outputs: int) -> ImageNetwork:
    head = keras.layers.Dense(outputs, kernel_initializer="zeros", name=_HEAD)
    return ImageNetwork(keras.Model(pixels, head(pooled)), head)


def _normalisation(source: str, config: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if timm := config.get("pretrained_cfg"):
        return np.array(timm["mean"]), np.array(timm["std"])
    if not (path := hub.find_file(source, _PREPROCESSOR)):
        raise UserError(f"The feature is a picture, but {source!r} is not an image model.")
    processor = hub.read_json(path)
    return np.array(processor["image_mean"]), np.array(processor["image_std"])
