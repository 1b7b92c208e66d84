"""`image`: JPEG, PNG or WebP, stored byte for byte unless `store: resized`."""

import io
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfpipe.features.picture import Picture, Stored, Unusable, check_pixels

_FORMATS = ("JPEG", "PNG", "WEBP")
_ORIENTATION_TAG = 0x0112
_RESIZED_JPEG_QUALITY = 95


@dataclass(frozen=True, kw_only=True)
class Image(Picture):
    kind: ClassVar[str] = "image"
    library: ClassVar[str] = "PIL"

    @property
    def channels(self) -> int:
        return 3

    def to_stored(self, content: bytes) -> Stored:
        import PIL.Image

        try:
            with warnings.catch_warnings(action="ignore"):  # Odd EXIF blocks, and Pillow's limit.
                image = PIL.Image.open(io.BytesIO(content), formats=_FORMATS)
                check_pixels(image.height, image.width)
                if self.store == "resized":
                    return Stored(self._resized(image))
                # An eighth of the size still reads all of a JPEG's data, which is the check.
                image.draft("L", (1, 1))
                image.load()
                orientation = image.getexif().get(_ORIENTATION_TAG, 1)
                if image.format == "PNG":  # TensorFlow, unlike `load`, minds the checksums.
                    PIL.Image.open(io.BytesIO(content)).verify()
        except PIL.UnidentifiedImageError:
            raise Unusable("is not a JPEG, PNG or WebP image") from None
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
            raise Unusable(f"cannot be decoded: {str(error).rstrip('.')}") from None
        return Stored(
            content, int(orientation) if orientation in range(1, 9) else 1, image.format == "WEBP"
        )

    def _resized(self, image: Any) -> bytes:
        import PIL.Image
        import PIL.ImageOps

        assert self.size is not None
        is_lossless = image.format == "PNG"
        image.draft("RGB", (2 * max(self.size),) * 2)
        image = PIL.ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16 bits at 255.
            image = PIL.Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGB").resize(self.size[::-1], PIL.Image.Resampling.BILINEAR)
        output = io.BytesIO()
        if is_lossless:
            image.save(output, "PNG", compress_level=1)
        else:
            image.save(output, "JPEG", quality=_RESIZED_JPEG_QUALITY)
        return output.getvalue()

    def to_pixels(self, content: Any) -> Any:
        import tensorflow as tf

        return tf.cond(
            tf.io.is_jpeg(content),
            # The default DCT is a fast approximation, which would blur what steganalysis seeks.
            lambda: tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_ACCURATE"),
            lambda: tf.io.decode_image(content, channels=3, expand_animations=False),
        )
