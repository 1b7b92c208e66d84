"""A pretrained image backbone from KerasHub, with its own normalisation and a new head."""

import os
from typing import Any, Self

import keras
import numpy as np

from tfpipe.features.base import Feature
from tfpipe.features.picture import Picture
from tfpipe.models import keras_file
from tfpipe.models.keras_file import all_layers
from tfpipe.models.network import Network, Request, in_units, only_input
from tfpipe.models.patches import PatchTokens, stretched
from tfpipe.models.text.families import FAMILIES
from tfpipe.plumbing import hub
from tfpipe.plumbing.errors import UserError, listing, require_extra
from tfpipe.tasks.base import Head, along_outputs

_PREPROCESSOR = "preprocessor_config.json"
_HEAD = "classifier"


class ImageNetwork(Network):
    kind = "image"
    # Frozen statistics depend neither on the replica count nor on filler rows.
    always_frozen = (keras.layers.BatchNormalization,)

    @classmethod
    def claims(cls, source: str) -> bool:
        """KerasHub has many, so it is asked last, about whatever is left."""
        return True

    @classmethod
    def choose_inputs(cls, source: str, features: list[Feature], are_named: bool) -> list[Feature]:
        if not (fitting := [each for each in features if isinstance(each, Picture)]):
            kind = hub.config_of(source).get("model_type")
            raise UserError(
                f"The model {source!r} is of type {kind!r}. For text, tfpipe loads "
                f"{listing(FAMILIES)}; build any other with package.module:function."
            )
        return only_input(source, "picture", [*fitting], features if are_named else [])

    @classmethod
    def create(cls, source: str, request: Request) -> Self:
        picture: Any = request.inputs[0]
        return cls._with_head(*_backbone(source, picture.shape), request.heads)

    @classmethod
    def open(cls, folder: str, request: Request) -> Self:
        require_extra("vision", "keras_hub")
        model, own_precision = keras_file.load(folder)
        if request.has_other_heads:
            return cls._with_head(model.input, model.get_layer(_HEAD).input, request.heads)
        return cls(model, own_precision)

    @classmethod
    def _with_head(cls, pixels: Any, pooled: Any, heads: list[Head]) -> Self:
        bias = along_outputs(heads, "bias")
        head = keras.layers.Dense(
            len(bias), kernel_initializer="zeros", dtype="float32", name=_HEAD
        )
        model = keras.Model(pixels, in_units(head(pooled), heads))
        head.bias.assign(bias)
        return cls(model, model.layers[model.layers.index(head) :], head.weights)

    @property
    def default_learning_rate(self) -> float:  # type: ignore[override]
        has_batch_norm = any(
            isinstance(each, self.always_frozen) for each in all_layers(self.model)
        )
        return 5e-4 if has_batch_norm else 5e-5


def _backbone(source: str, shape: tuple[int, ...]) -> tuple[Any, Any]:
    """Its input, and its pooled output."""
    require_extra("vision", "keras_hub")
    import keras_hub

    if shape[-1] not in (1, 3):
        raise UserError(f"Pretrained backbones take one window or three, not {shape[-1]}.")
    config = hub.config_of(source)
    mean, deviation = _normalisation(source, config)
    try:
        folder = os.path.dirname(hub.weight_files(source)[0])
        backbone = keras_hub.models.Backbone.from_preset(folder)
    except ValueError as error:
        raise UserError(f"KerasHub cannot load {source!r}: {str(error)[:200]}") from None

    pixels = keras.Input(shape, dtype="uint8")
    x = pixels if shape[-1] == 3 else keras.layers.Concatenate()([pixels] * 3)
    x = keras.layers.Rescaling((1 / 255 / deviation).tolist(), (-mean / deviation).tolist())(x)
    sides = keras.tree.flatten(backbone.input)[0].shape[1:3]
    if config.get("model_type") == "dinov2" or (
        config.get("model_type") == "vit" and sides != shape[:2]
    ):
        x = _at_any_size(backbone, x)
    elif sides[0] is None or sides == shape[:2]:
        x = backbone(x)
    else:
        raise UserError(
            f"{source!r} takes {sides} pixels. Set the feature's `size` to {list(sides)}."
        )
    x = keras.layers.GlobalAveragePooling2D()(x) if len(x.shape) == 4 else x[:, 0]
    return pixels, x


def _at_any_size(backbone: Any, x: Any) -> Any:
    """KerasHub's ViT has one size. Its DINOv2 takes only squares, and saves resampled positions."""
    start, *rest = (layer for layer in backbone.layers if layer.weights)
    if hasattr(start, "cls_token"):
        patches, first = start.patch_embeddings.projection, start.cls_token
        positions = start.position_embeddings.numpy()[0]
    else:
        patches, first = start.patch_embedding, start.class_token
        positions = start.position_embedding.embeddings.numpy()
    if min(x.shape[1:3]) < patches.kernel_size[0]:
        raise UserError(f"This model needs a `size` of {patches.kernel_size[0]} pixels or more.")
    grid, tokens = patches(x), PatchTokens()
    x = tokens(grid)
    tokens.set_weights([first.numpy(), stretched(positions, *grid.shape[1:3])])
    for layer in rest:
        x = keras.tree.flatten(layer(x))[0]
    return x


def _normalisation(source: str, config: dict[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    if timm := config.get("pretrained_cfg"):
        return np.array(timm["mean"]), np.array(timm["std"])
    if not (path := hub.find_file(source, _PREPROCESSOR)):
        raise UserError(f"The feature is a picture, but {source!r} is not an image model.")
    processor = hub.read_json(path)
    return np.array(processor["image_mean"]), np.array(processor["image_std"])
