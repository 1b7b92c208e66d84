"""What a `Predictor` is called with -> a DataFrame with the columns that its run reads."""

import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

from tfpipe.converter.readers.block import find_columns, fold_name
from tfpipe.features.picture import Picture
from tfpipe.plumbing.errors import UserError, brief, listing
from tfpipe.runs.run import Run

# Pixels that are given as such are stored without loss, and without the time to compress them.
_LOSSLESS = {"format": "PNG", "compress_level": 0}


def as_frame(data: Any, run: Run) -> pd.DataFrame:
    pictures = [each.columns[0] for each in run.inputs if isinstance(each, Picture)]
    frame = data if isinstance(data, pd.DataFrame) else _Rows(run.columns, pictures).frame(data)
    for place in find_columns(pictures, list(map(str, frame.columns))).values():
        frame = frame.copy(deep=False)
        frame.isetitem(place, pd.Series(map(_as_file, frame.iloc[:, place]), frame.index, object))
    return frame


@dataclass(frozen=True)
class _Rows:
    """Tells one row from several."""

    columns: list[str]
    pictures: list[str]

    def frame(self, data: Any) -> pd.DataFrame:
        data = _plain(data)
        if isinstance(data, pd.Series) and self._names_all(data.index):  # A row of a DataFrame.
            return self._of_dicts([data.to_dict()], [data.name])
        if isinstance(data, np.ndarray) and data.dtype.names:
            return pd.DataFrame({name: list(data[name]) for name in data.dtype.names})
        if isinstance(data, Mapping):
            return self._of_mapping(data)
        is_row = isinstance(data, tuple) and len(data) == len(self.columns) > 1
        if (
            self._is_cell(data)
            or hasattr(data, "_asdict")
            or (is_row and any(map(self._is_cell, data)))
        ):
            data = [data]
        if not np.iterable(data) or isinstance(data, set | frozenset):
            raise UserError(f"A Predictor takes a list of rows or a DataFrame, not {brief(data)}.")
        index = data.index if isinstance(data, pd.Series) else None
        rows = [self._by_name(row) for row in data]
        if rows and all(isinstance(row, Mapping) for row in rows):
            return self._of_dicts(rows, index)
        if len(self.columns) == 1:
            return pd.DataFrame({self.columns[0]: pd.Series(rows, index, object)})
        if not all(
            isinstance(row, tuple | list | np.ndarray) and len(row) == len(self.columns)
            for row in rows
        ):
            raise UserError(
                f"This run reads {listing(self.columns)}. Give a DataFrame, or a list with a tuple "
                f"of {len(self.columns)} values for each row."
            )
        return self._of_dicts([dict(zip(self.columns, row, strict=True)) for row in rows], index)

    def _of_mapping(self, data: Mapping) -> pd.DataFrame:
        data = {name: _plain(values) for name, values in data.items()}
        if any(self._is_cell(each) or not np.iterable(each) for each in data.values()):
            return self._of_dicts([data], None)
        if len({len(each) for each in data.values()}) > 1:
            raise UserError("The columns in this dict differ in length.")
        keyed = Mapping | pd.Series
        return pd.DataFrame(
            {name: v if isinstance(v, keyed) else list(v) for name, v in data.items()}
        )

    def _of_dicts(self, rows: list, index: Any) -> pd.DataFrame:
        return pd.DataFrame([dict(row) for row in rows], index, None if rows else self.columns)

    def _by_name(self, row: Any) -> Any:
        """A row that names its values is never read by their order."""
        if isinstance(row, pd.Series) and self._names_all(row.index):
            return row.to_dict()
        return row._asdict() if hasattr(row, "_asdict") else row

    def _names_all(self, names: pd.Index) -> bool:
        wanted = set(map(fold_name, self.columns))
        return not is_numeric_dtype(names) and wanted <= {fold_name(str(name)) for name in names}

    def _is_cell(self, value: Any) -> bool:
        if isinstance(value, np.ndarray) and value.dtype.kind in "uif":
            # Three axes are several grey pictures only if the last is too long for channels.
            return bool(self.pictures) and (
                value.ndim == 2 or value.shape[2:] in ((1,), (3,), (4,))
            )
        if isinstance(value, str | bytes | bytearray | os.PathLike | io.IOBase) or _is_image(value):
            return True
        return len(self.columns) > 1 and not np.iterable(value)


def _plain(value: Any) -> Any:
    """A tensor as NumPy's."""
    is_tensor = hasattr(value, "__array__") and not isinstance(value, pd.Series | np.generic)
    return np.asarray(value)[()] if is_tensor else value


def _is_image(value: Any) -> bool:
    """Pillow's, which may not be installed."""
    return hasattr(value, "getexif")


def _as_file(picture: Any) -> Any:
    """A path, or a file's bytes."""
    if isinstance(picture, os.PathLike):
        return os.fspath(picture)
    if isinstance(picture, io.IOBase | bytearray):
        return picture.read() if isinstance(picture, io.IOBase) else bytes(picture)
    if isinstance(picture, str | bytes) or not (
        _is_image(picture) or hasattr(picture, "__array__")
    ):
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
