"""What `image` and `dicom` share: cells that are files, and pixels fitted to one shape at load."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np
import pyarrow as pa

from tfpipe.features import keys
from tfpipe.features.base import Cropping, Decoding, Encoded, Feature, Places
from tfpipe.features.cells import Column
from tfpipe.features.files import Unusable, read_each
from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError, require_extra

MAX_PIXELS = 100_000_000
PICTURE_TYPES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".dcm")
DEFAULT_SIZE = (224, 224)

# ImageNet's 8% suits long training from nothing. In a few epochs it would only lose the subject.
_LEAST_AREA, _MOST_STRETCH = 0.35, 4 / 3


@dataclass(frozen=True)
class Stored:
    content: bytes
    orientation: int = 1
    """EXIF's number for how the pixels must be turned."""


def check_pixels(height: int, width: int) -> None:
    if height * width > MAX_PIXELS:
        raise Unusable(f"has {width} x {height} pixels, over the limit of {MAX_PIXELS:,}")


@dataclass(frozen=True, kw_only=True)
class Picture(Feature):
    role = "content"
    default_epochs = 6  # An image backbone adapts more slowly than a language model.
    library: ClassVar[str]

    size: tuple[int, ...] | None = None
    """Height and width to resize to."""
    crop: tuple[int, ...] | None = None
    """Height and width to cut out, after any resizing. Smaller pictures are padded."""
    store: Literal["original", "resized"] = "original"

    def __post_init__(self) -> None:
        super().__post_init__()
        for option in ("size", "crop"):
            sides = getattr(self, option)
            if sides is not None:
                if len(sides) not in (1, 2) or min(sides) < 1 or sides[0] * sides[-1] > MAX_PIXELS:
                    raise UserError(f"`{option}` is one side or [height, width], in pixels.")
                object.__setattr__(self, option, (sides[0], sides[-1]))
        if not (self.size or self.crop):
            object.__setattr__(self, "size", DEFAULT_SIZE)
        if self.store == "resized" and not self.size:
            raise UserError("`store: resized` needs a `size`.")

    @property
    def reads_files(self) -> bool:
        return True

    @property
    def channels(self) -> int:
        raise NotImplementedError

    @property
    def shape(self) -> tuple[int, ...]:
        return (*(self.crop or self.size or ()), self.channels)

    @property
    def _orientation(self) -> str:
        return f"{self.name}/orientation"

    def to_stored(self, content: bytes) -> Stored:
        raise NotImplementedError

    def to_pixels(self, content: Any) -> Any:
        """A string tensor of `Stored.content` -> uint8 `[height, width, channels]`."""
        raise NotImplementedError

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        require_extra("vision", self.library)

        def read(content: bytes) -> tuple[Stored, np.uint64]:
            return self.to_stored(content), keys.of_bytes([content])[0]

        blank = Stored(b""), np.uint64(keys.EMPTY)
        stored, row_keys = zip(*read_each(columns[0], places.data, read, blank), strict=True)
        contents = pa.array([each.content for each in stored], pa.large_binary())
        fields = {self.name: ragged.singles(contents)}
        orientations = np.array([each.orientation for each in stored])
        turned = orientations != 1
        fields[self._orientation] = ragged.lists(orientations[turned], turned)
        return Encoded(fields, keys=np.array(row_keys))

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        return {
            self.name: tf.io.FixedLenFeature([], tf.string, ""),
            self._orientation: tf.io.FixedLenFeature([], tf.int64, 1),
        }

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        def decode_one(row: tuple) -> Any:
            content, orientation, seed = row
            return tf.cond(
                content == b"",
                lambda: tf.zeros(self.shape, tf.uint8),
                lambda: self.fit(
                    _upright(self.to_pixels(content), orientation), batch.cropping, seed
                ),
            )

        rows = (batch.parsed[self.name], batch.parsed[self._orientation], batch.seeds)
        signature = tf.TensorSpec(self.shape, tf.uint8)
        # Batches run in parallel. Within one, few pictures are at full size at a time.
        pictures = tf.map_fn(decode_one, rows, parallel_iterations=2, fn_output_signature=signature)
        return {self.name: pictures}

    def fit(self, pixels: Any, cropping: Cropping = None, seed: Any = None) -> Any:
        """Resizes and crops one picture, at its centre unless `cropping` says otherwise."""
        import tensorflow as tf

        if cropping == "resized_crop":
            return tf.ensure_shape(_resize(_random_part(pixels, seed), self.shape[:2]), self.shape)
        if self.size:
            pixels = _resize(pixels, self.size)
        if self.crop:
            spare = tf.shape(pixels)[:2] - self.crop
            if not cropping:
                corner = tf.maximum(spare, 0) // 2
            else:
                draws = tf.random.stateless_uniform([2], seed, 0, 1 << 30, tf.int32)
                corner = draws % (tf.maximum(spare, 0) + 1)
            pixels = pixels[corner[0] :, corner[1] :][: self.crop[0], : self.crop[1]]
            pixels = tf.image.resize_with_crop_or_pad(pixels, *self.crop)
        return tf.ensure_shape(pixels, self.shape)


def _random_part(pixels: Any, seed: Any) -> Any:
    """Its shape is near the whole picture's, so it is stretched about as much as that would be."""
    import tensorflow as tf

    draws, whole = tf.random.stateless_uniform([4], seed), tf.cast(tf.shape(pixels)[:2], tf.float32)
    area, stretch = _LEAST_AREA + (1 - _LEAST_AREA) * draws[0], _MOST_STRETCH ** (2 * draws[1] - 1)
    sides = tf.clip_by_value(tf.round(whole * tf.sqrt(area * stretch ** [1.0, -1.0])), 1, whole)
    start = tf.minimum(tf.floor(draws[2:] * (whole - sides + 1)), whole - sides)
    start, sides = tf.cast(start, tf.int32), tf.cast(sides, tf.int32)
    return pixels[start[0] : start[0] + sides[0], start[1] : start[1] + sides[1]]


def _upright(pixels: Any, orientation: Any) -> Any:
    import tensorflow as tf

    def turn() -> Any:
        flat = tf.cond(orientation > 4, lambda: tf.transpose(pixels, [1, 0, 2]), lambda: pixels)
        # Orientations 1 and 5 flip nothing, 2 and 6 the columns, 3 and 7 both, 4 and 8 the rows.
        flips = tf.gather([[False, False], [False, True], [True, True], [True, False]], quarter)
        return tf.reverse(flat, tf.where(flips)[:, 0])

    quarter = (orientation - 1) % 4
    return tf.cond(orientation == 1, lambda: pixels, turn)


def _resize(pixels: Any, size: tuple[int, ...]) -> Any:
    import tensorflow as tf

    def along_first_axis(planes: Any, length: int) -> Any:
        column = tf.reshape(planes, [1, tf.shape(planes)[0], 1, -1])
        resized = tf.image.resize(column, (length, 1), antialias=True)
        return tf.reshape(resized, [length, -1, tf.shape(planes)[2]])

    def resample() -> Any:
        """The very pixels of one `resize`, in half the time: its pass along rows is slow."""
        turned = tf.transpose(along_first_axis(pixels, size[0]), [1, 0, 2])
        # The weights are never negative, so nothing needs clipping.
        rounded = tf.cast(along_first_axis(turned, size[1]) + 0.5, tf.uint8)
        return tf.transpose(rounded, [1, 0, 2])

    return tf.cond(tf.reduce_all(tf.shape(pixels)[:2] == size), lambda: pixels, resample)
