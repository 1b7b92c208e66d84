"""Seeded changes to pictures. Each draw of a row has its own seed, so resuming repeats them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfpipe.features.base import Cropping
from tfpipe.features.picture import Picture
from tfpipe.plumbing.errors import UserError, check_choice

Change = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]
Augment = bool | str | Change | Sequence[str | Change] | None

_CROP, _RESIZED_CROP = "crop", "resized_crop"
_JITTER = 0.3
_GREY = (0.299, 0.587, 0.114)


def _rotate(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    if image.shape[0] != image.shape[1]:
        raise UserError("`rotate` needs a square `size` or `crop`.")
    return tf.image.rot90(image, tf.random.stateless_uniform([], seed, 0, 4, tf.int32))


def _jitter(image: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
    """Scales saturation, contrast and brightness. The hue stays, since it often tells the class."""
    saturation, contrast, brightness = tf.unstack(
        tf.random.stateless_uniform([3], seed, 1 - _JITTER, 1 + _JITTER)
    )
    x, channels = tf.cast(image, tf.float32), image.shape[-1]
    grey = tf.tensordot(x, _GREY if channels == 3 else [1 / channels] * channels, 1)[..., None]
    from_grey = grey * (1 - saturation) * contrast + tf.reduce_mean(grey) * (1 - contrast)
    x = x * (saturation * contrast * brightness) + (from_grey * brightness + 0.5)
    return tf.cast(tf.clip_by_value(x, 0, 255), tf.uint8)


_CHANGES: dict[str, Change] = {
    "flip": tf.image.stateless_random_flip_left_right,
    "flip_vertical": tf.image.stateless_random_flip_up_down,
    "rotate": _rotate,
    "color_jitter": _jitter,
}


@dataclass(frozen=True)
class Augmenter:
    cropping: Cropping
    changes: list[Change]

    def __call__(self, images: tf.Tensor, seeds: tf.Tensor) -> tf.Tensor:
        def change_one(row: tuple[tf.Tensor, tf.Tensor]) -> tf.Tensor:
            image, seed = row
            for number, change in enumerate(self.changes):
                image = change(
                    image, tf.random.fold_in(seed, tf.constant(number, tf.int64), "philox")
                )
            if image.dtype != tf.uint8:
                raise UserError(f"An `augment` function must return uint8, not {image.dtype.name}.")
            return tf.ensure_shape(image, images.shape[1:])

        if not self.changes:
            return images
        signature = tf.TensorSpec(images.shape[1:], tf.uint8)
        return tf.map_fn(change_one, (images, seeds), fn_output_signature=signature)


def make_augmenter(augment: Augment, pictures: list[Picture]) -> Augmenter:
    if augment and not pictures:
        raise UserError("`augment` changes pictures, but no image or dicom feature is read.")
    has_crop = any(picture.crop for picture in pictures)
    if augment is None or isinstance(augment, bool):
        augment = [_CROP] * has_crop + ["flip"] if augment else ()
    steps = [augment] if isinstance(augment, str) or callable(augment) else list(augment)
    if _CROP in steps and not has_crop:
        raise UserError(
            f"Augmenting by crop moves the feature's `crop`, but {pictures[0].name!r} has none. "
            "Give it one in the spec, such as `size: 256, crop: 224`, or leave crop out."
        )
    changes: list[Change] = []
    for step in steps:
        if not isinstance(step, str):
            changes.append(tf.function(step))  # So that it may branch on tensors.
        elif step not in (_CROP, _RESIZED_CROP):
            check_choice("augmentation", step, [_CROP, _RESIZED_CROP, *_CHANGES])
            changes.append(_CHANGES[step])
    # A resized crop already lies anywhere.
    cropping: Any = next((name for name in (_RESIZED_CROP, _CROP) if name in steps), None)
    return Augmenter(cropping, changes)
