"""`image`: JPEG, PNG and WebP are stored byte for byte, and all else that Pillow reads as PNG."""

import io
import warnings
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfpipe.features.files import Unusable
from tfpipe.features.picture import Picture, Stored, check_pixels
from tfpipe.plumbing.errors import check_range

_AS_THEY_ARE = ("JPEG", "MPO", "PNG", "WEBP")
# Programs, which Pillow would hand to an interpreter.
_NEVER_OPENED = ("EPS", "WMF")
_ORIENTATION_TAG = 0x0112
_RESIZED_JPEG_QUALITY = 95
# Scanners put 10 to 14 bits into 16, and such a picture would load nearly black.
_MOST_SHALLOW_BITS = 14


def open_picture(content: bytes) -> Any:
    import PIL.Image

    try:
        return PIL.Image.open(io.BytesIO(content), formats=("JPEG", "PNG", "WEBP"))
    except PIL.UnidentifiedImageError:
        PIL.Image.init()
        formats = [name for name in PIL.Image.ID if name not in _NEVER_OPENED]
        return PIL.Image.open(io.BytesIO(content), formats=formats)


@dataclass(frozen=True, kw_only=True)
class Image(Picture):
    kind: ClassVar[str] = "image"
    library: ClassVar[str] = "PIL"

    bits: int | None = None
    """How many of a 16-bit picture's bits are in use."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range(8, 16, bits=self.bits)

    @property
    def channels(self) -> int:
        return 3

    def to_stored(self, content: bytes) -> Stored:
        import PIL.Image

        try:
            with warnings.catch_warnings(action="ignore"):  # Odd EXIF blocks, and Pillow's limit.
                return self._store(open_picture(content), content)
        except PIL.UnidentifiedImageError:
            raise Unusable(
                "is no picture file. For DICOM use `kind: dicom`, and for raw pixels "
                "`kind: array` with `dtype: uint8` and their `shape`"
            ) from None
        except (OSError, SyntaxError, ValueError, PIL.Image.DecompressionBombError) as error:
            raise Unusable(f"cannot be decoded: {str(error).rstrip('.')}") from None

    def _store(self, image: Any, content: bytes) -> Stored:
        import PIL.Image
        import PIL.ImageOps

        check_pixels(image.height, image.width)
        if image.format == "TIFF" and image.n_frames > 1:
            raise Unusable(f"has {image.n_frames} pages. Split it into one file a page")
        is_lossy = image.format in ("JPEG", "MPO", "WEBP")
        is_deep = image.mode[0] in "IF" or (";16" in str(image.tile[:1]) and image.format != "BMP")
        if self.store == "original" and image.format in _AS_THEY_ARE:
            # An eighth of the size still reads all of a JPEG's data, which is the check.
            image.draft("L", (1, 1))
            image.load()
            if image.format == "PNG":  # TensorFlow, unlike `load`, minds the checksums.
                PIL.Image.open(io.BytesIO(content)).verify()
            if is_deep:
                self._to_8_bits(image)
            if not is_deep or self.bits in (None, 16):
                turn = image.getexif().get(_ORIENTATION_TAG, 1)
                return Stored(content, int(turn) if turn in range(1, 9) else 1)
        if self.store == "resized" and self.size:
            image.draft("RGB", (2 * max(self.size),) * 2)
        image = PIL.ImageOps.exif_transpose(image)
        image = self._to_8_bits(image) if is_deep else image
        image = image.convert("L" if image.mode in ("1", "L") and not is_lossy else "RGB")
        if self.store == "resized" and self.size:
            image = image.resize(self.size[::-1], PIL.Image.Resampling.BILINEAR)
        output = io.BytesIO()
        if is_lossy:
            image.save(output, "JPEG", quality=_RESIZED_JPEG_QUALITY)
        else:
            image.save(output, "PNG", compress_level=1)
        return Stored(output.getvalue())

    def _to_8_bits(self, image: Any) -> Any:
        import PIL.Image

        is_grey = image.mode[0] in "IF"
        # Of 16-bit colour, Pillow reads only the upper byte.
        pixels = np.asarray(image) if is_grey else np.asarray(image.convert("RGB"), np.int32) << 8
        if image.mode == "F" or pixels.min() < 0 or pixels.max() >= 1 << 16:
            raise Unusable("has 32-bit or signed values. Save it with 8 or 16 bits")
        used = int(pixels.max()).bit_length()
        if self.bits is None and 0 < used <= _MOST_SHALLOW_BITS:
            raise Unusable(
                f"is a 16-bit picture that uses only {used} bits, and would load nearly black. "
                "Give the feature the depth of all its pictures, as in `bits: 12` or `bits: 16`"
            )
        bits = self.bits or 16
        if used > bits:
            raise Unusable(f"uses {used} bits, but the feature has `bits: {bits}`")
        if bits < 16 and not is_grey:
            raise Unusable(f"has {bits} of 16 bits in colour, which cannot be read. Save it with 8")
        return PIL.Image.fromarray((pixels >> (bits - 8)).astype(np.uint8))

    def to_pixels(self, content: Any) -> Any:
        import tensorflow as tf

        return tf.cond(
            tf.io.is_jpeg(content),
            # The default DCT is a fast approximation, which would blur what steganalysis seeks.
            lambda: tf.io.decode_jpeg(content, channels=3, dct_method="INTEGER_ACCURATE"),
            lambda: tf.io.decode_image(content, channels=3, expand_animations=False),
        )
