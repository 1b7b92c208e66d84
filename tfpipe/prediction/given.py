"""What a `Predictor` is called with -> a DataFrame with the columns that its run reads."""

import io
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from tfpipe.features.picture import Picture
from tfpipe.plumbing.errors import UserError, brief, listing
from tfpipe.runs.run import Run

# Pixels that are given as such are stored without loss, and without the time to compress them.
_LOSSLESS = {"format": "PNG", "compress_level": 0}


def as_frame(data: Any, run: Run) -> pd.DataFrame:
    columns = list(dict.fromkeys(name for feature in run.inputs for name in feature.columns))
    pictures = [each.columns[0] for each in run.inputs if isinstance(each, Picture)]
    frame = data if isinstance(data, pd.DataFrame) else _of_rows(data, columns, bool(pictures))
    files = {name: frame[name].map(_as_file) for name in pictures if name in frame}
    return frame.assign(**files) if files else frame


def _of_rows(data: Any, columns: list[str], has_pictures: bool) -> pd.DataFrame:
    is_picture = has_pictures and (
        _is_image(data)
        or (isinstance(data, np.ndarray) and data.ndim < 4 and data.dtype.kind in "uif")
    )
    if isinstance(data, Mapping):
        is_row = any(np.isscalar(each) or _is_image(each) for each in data.values())
        if not is_row and len({len(each) for each in data.values()}) > 1:
            raise UserError("The columns in this dict differ in length.")
        return pd.DataFrame([data] if is_row else {name: list(v) for name, v in data.items()})
    if isinstance(data, str | bytes | os.PathLike) or is_picture:
        data = [data]
    if not np.iterable(data) or isinstance(data, set | frozenset):
        raise UserError(f"A Predictor takes a list of rows or a DataFrame, not {brief(data)}.")
    rows, index = list(data), data.index if isinstance(data, pd.Series) else None
    if rows and all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(rows, index)
    if len(columns) == 1:
        return pd.DataFrame({columns[0]: pd.Series(rows, index, object)})
    if not all(
        isinstance(row, tuple | list | np.ndarray) and len(row) == len(columns) for row in rows
    ):
        raise UserError(
            f"This run reads {listing(columns)}. Give a DataFrame, or a list with a tuple of "
            f"{len(columns)} values for each row."
        )
    return pd.DataFrame(map(tuple, rows), index, columns)


def _is_image(value: Any) -> bool:
    """Pillow's, which may not be installed."""
    return hasattr(value, "getexif")


def _as_file(picture: Any) -> Any:
    """A path, or a file's bytes."""
    if isinstance(picture, os.PathLike):
        return os.fspath(picture)
    if not (_is_image(picture) or hasattr(picture, "__array__")):
        return picture
    import PIL.Image
    import PIL.ImageOps

    if not _is_image(picture):
        pixels = np.asarray(picture)
        pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
        if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
            raise UserError(
                "A picture's pixels are uint8, as [height, width] or [height, width, 3], "
                f"not {pixels.dtype} {list(pixels.shape)}."
            )
        picture = PIL.Image.fromarray(pixels)
    picture = PIL.ImageOps.exif_transpose(picture)
    is_storable = picture.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
    (picture if is_storable else picture.convert("RGB")).save(file := io.BytesIO(), **_LOSSLESS)
    return file.getvalue()
