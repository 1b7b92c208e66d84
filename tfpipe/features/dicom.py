"""`dicom`: a slice, seen through windows. Only pixels are stored, never a tag."""

import functools
import io
import struct
import warnings
import zlib
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tfpipe.features.files import Unusable
from tfpipe.features.picture import Picture, Stored, check_pixels
from tfpipe.plumbing.errors import check_range

_FIRST_GROUPS = (b"\2\0", b"\10\0", b"\0\10")
# By whether value types are implicit, and whether the file is little-endian.
_SYNTAXES: dict[Any, Any] = {
    (True, True): "1.2.840.10008.1.2",
    (False, True): "1.2.840.10008.1.2.1",
    (False, False): "1.2.840.10008.1.2.2",
}
_PNG_FILTER_UP = 2
_MOST_UNITS = 10**12


@dataclass(frozen=True, kw_only=True)
class Window:
    level: float
    width: float

    def __post_init__(self) -> None:
        check_range(-_MOST_UNITS, _MOST_UNITS, level=self.level)
        check_range(2, _MOST_UNITS, width=self.width)

    def apply(self, units: np.ndarray) -> np.ndarray:
        """DICOM's linear window (PS3.3 C.11.2.1.2), from 0 to 1."""
        return np.clip((units - (self.level - 0.5)) / (self.width - 1) + 0.5, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Dicom(Picture):
    kind: ClassVar[str] = "dicom"
    library: ClassVar[str] = "pydicom"

    windows: tuple[Window, ...] = ()
    """By default one: each file's own."""

    @property
    def channels(self) -> int:
        return len(self.windows) or 1

    def to_stored(self, content: bytes) -> Stored:
        """One grey PNG, with the windows one below the other."""
        import PIL.Image

        with warnings.catch_warnings(action="ignore"):  # Scanners bend the standard's text fields.
            planes = self._planes(*_read_slice(content))
        if self.store == "resized":
            assert self.size is not None
            size, method = (self.size[1], self.size[0]), PIL.Image.Resampling.BILINEAR
            planes = np.array([PIL.Image.fromarray(plane).resize(size, method) for plane in planes])
        return Stored(_grey_png(np.concatenate(planes)))

    def _planes(self, dataset: Any, pixels: np.ndarray) -> np.ndarray:
        from pydicom.pixels import apply_modality_lut

        inverted = dataset.PhotometricInterpretation == "MONOCHROME1"
        if not self.windows:
            grey = np.rint(_own_window(dataset, apply_modality_lut(pixels, dataset)) * 255)
            return (255 - grey if inverted else grey).astype(np.uint8)[None]
        if pixels.itemsize > 2 or "ModalityLUTSequence" in dataset:
            return _windowed(apply_modality_lut(pixels, dataset), self.windows, inverted)
        table = _table(pixels.dtype.kind == "i", *_rescaling(dataset), self.windows, inverted)
        return np.take(table, pixels.astype(np.uint16), axis=1)

    def to_pixels(self, content: Any) -> Any:
        import tensorflow as tf

        stacked = tf.io.decode_png(content, channels=1)
        planes = tf.reshape(stacked, [self.channels, -1, tf.shape(stacked)[1]])
        return tf.transpose(planes, [1, 2, 0])


def _grey_png(pixels: np.ndarray) -> bytes:
    """Pillow tries five filters on every line, which takes most of a conversion. One is enough."""
    lines = np.insert(np.diff(pixels, axis=0, prepend=np.uint8(0)), 0, _PNG_FILTER_UP, axis=1)
    compressor = zlib.compressobj(1, strategy=zlib.Z_RLE)
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", *pixels.shape[::-1], 8, 0, 0, 0, 0),
        b"IDAT" + compressor.compress(lines.tobytes()) + compressor.flush(),
        b"IEND",
    ]
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _own_window(dataset: Any, units: np.ndarray) -> np.ndarray:
    """From 0 to 1: through the file's VOI LUT or first window, or else from least to most."""
    from pydicom.pixels import apply_voi_lut

    try:
        if dataset.get("VOILUTSequence"):
            top = 2 ** dataset.VOILUTSequence[0].LUTDescriptor[2] - 1
            return apply_voi_lut(np.rint(units).astype(np.int32), dataset) / top
        least, most = units.min(), units.max()
        if dataset.get("WindowWidth") and dataset.get("WindowCenter") is not None:
            dataset.BitsStored = dataset.get("BitsStored", 16)  # Float pixels have none.
            dataset.PixelRepresentation = dataset.get("PixelRepresentation", 0)
            least, most = apply_voi_lut(np.array([-1e300, 1e300]), dataset)
            units = apply_voi_lut(units, dataset)
        return (units.astype(np.float64) - least) / ((float(most) - float(least)) or 1)
    except (ValueError, NotImplementedError) as error:
        raise Unusable(f"has a window that cannot be applied ({error}). Give `windows`") from None


def _windowed(units: np.ndarray, windows: tuple[Window, ...], inverted: bool) -> np.ndarray:
    planes = np.stack([np.rint(window.apply(units) * 255).astype(np.uint8) for window in windows])
    return 255 - planes if inverted else planes


@functools.lru_cache(maxsize=16)
def _table(
    signed: bool, slope: float, intercept: float, windows: tuple[Window, ...], inverted: bool
) -> np.ndarray:
    """Each window's grey for every 16-bit value; a series shares one."""
    stored = np.arange(1 << 16, dtype=np.uint16).view(np.int16 if signed else np.uint16)
    return _windowed(stored * slope + intercept, windows, inverted)


def _rescaling(dataset: Any) -> tuple[float, float]:
    # Enhanced CT keeps the two numbers in a functional group.
    for groups in ("SharedFunctionalGroupsSequence", "PerFrameFunctionalGroupsSequence"):
        for group in dataset.get(groups) or []:
            if group.get("PixelValueTransformationSequence"):
                return _rescaling(group.PixelValueTransformationSequence[0])
    return float(dataset.get("RescaleSlope") or 1), float(dataset.get("RescaleIntercept") or 0)


def _read_slice(content: bytes) -> tuple[Any, np.ndarray]:
    import pydicom

    syntax = "unknown"
    try:
        # Old files have no preamble, and start with their first tag, of group 2 or 8.
        dataset = pydicom.dcmread(io.BytesIO(content), force=content[:2] in _FIRST_GROUPS)
        if "TransferSyntaxUID" not in dataset.file_meta:
            dataset.file_meta.TransferSyntaxUID = _SYNTAXES[dataset.original_encoding]
        syntax = dataset.file_meta.TransferSyntaxUID.name
        if not any(f"{kind}PixelData" in dataset for kind in ("", "Float", "DoubleFloat")):
            raise Unusable("has no pixel data, or is cut short")
        check_pixels(dataset.Rows, dataset.Columns)
        if (frames := int(dataset.get("NumberOfFrames") or 1)) > 1:
            raise Unusable(f"has {frames} frames. Split it into one file a slice")
        if not dataset.PhotometricInterpretation.startswith("MONOCHROME"):
            raise Unusable(f"is in colour ({dataset.PhotometricInterpretation}); windows need grey")
        return dataset, np.nan_to_num(dataset.pixel_array, copy=False)
    except Unusable:
        raise
    except pydicom.errors.InvalidDicomError:
        raise Unusable("is not a DICOM file") from None
    except Exception as error:  # Each decoder raises its own.
        reason = " ".join(str(error).split())[:200].rstrip(".")
        raise Unusable(f"cannot be decoded (transfer syntax: {syntax}): {reason}") from None
