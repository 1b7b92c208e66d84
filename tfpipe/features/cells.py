"""A source column, read as text, numbers or lists, with a reason for each cell that is none."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.features import notation
from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError, brief

MAX_CELL_BYTES = 16 << 20
TOO_LARGE = f"is over the limit of {MAX_CELL_BYTES >> 20} MB for one cell"

NO_NUMBER = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "?", ".")

_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_MIXED = pa.struct({"one": pa.large_string(), "printed": pa.large_string()})
_EXACT_IN_FLOAT = 2.0**53


def flags(array: pa.Array) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_words(kind: pa.DataType) -> bool:
    return kind in (
        pa.string(),
        pa.large_string(),
        pa.string_view(),
        pa.binary(),
        pa.large_binary(),
    )


def mixed_cells(values: list[str | list | None]) -> pa.Array:
    """Text and lists in one column, each cell to be read as it would be among its own kind."""

    def both(value: str | list | None) -> tuple:
        if not isinstance(value, list):
            return value, value
        return (value[0] or "" if len(value) == 1 else None if value else ""), json.dumps(value)

    return pa.array(map(both, values), _MIXED)


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.Array
    problems: dict[int, str]
    """Row -> why it cannot be converted. Shared by the columns of a chunk."""
    rows: np.ndarray | None = None
    """The row of each cell, when the cells are the items of lists."""
    is_text: bool = False
    """Whether its file holds nothing but text, so that no cell is raw bytes."""
    decimal: str | None = None
    class_names: tuple[str, ...] = ()
    """What its file says that the numbers 0, 1, ... stand for."""
    styles: notation.Styles = field(default_factory=dict)
    """Filled in as it is read as numbers."""

    def reject(self, bad: np.ndarray | list[int], why: str, limit: int = 60) -> None:
        """`bad` is a mask or positions; `why` continues "column 'x' holds 'y', "."""
        bad = np.asarray(bad)
        for position in (np.flatnonzero(bad) if bad.dtype == bool else bad).tolist():
            row = position if self.rows is None else int(self.rows[position])
            value = self.cells[position].as_py()
            if isinstance(value, dict):
                value = value.get("printed") or value.get("path") or value
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, bytes) and len(value) < 4096 and b"\0" not in value:
                value = value.decode(errors="backslashreplace")
            shown = brief(value, limit) if isinstance(value, str) else brief(value)
            held = "is empty" if value in (None, "", []) else f"holds {shown}"
            self.problems.setdefault(row, f"column {self.name!r} {held}, {why}")

    def scalars(self) -> pa.Array:
        """One value a row. A list of one, as in a TFRecord, counts as that value."""
        cells, why = self.cells, "which is a list, not one value. Use another feature kind."
        if cells.type == _MIXED:
            self.reject(
                flags(cells.field("one").is_null()) & flags(cells.field("printed").is_valid()), why
            )
            return cells.field("one")
        if is_list(cells.type):
            lengths = ragged.lengths_of(cells)
            self.reject(lengths > 1, why)
            cells = cells.flatten().take(
                pa.array(ragged.offsets_of(lengths)[:-1], mask=lengths < 1)
            )
        if pa.types.is_nested(cells.type):
            raise UserError(
                f"column {self.name!r} has the type {self.cells.type}, which this feature's kind "
                f"cannot hold. Name a field of it, as in `column: {self.name}.FIELD`."
            )
        return cells

    def raw(self) -> pa.LargeBinaryArray:
        """Cells as bytes; an empty cell has none."""
        cells = self.scalars()
        if not (pa.types.is_primitive(cells.type) or pa.types.is_decimal(cells.type)):
            return cells.cast(pa.large_binary()).fill_null(b"")
        return cells.cast(pa.large_string()).cast(pa.large_binary()).fill_null(b"")

    def bounded(self) -> pa.LargeBinaryArray:
        cells = self.raw()
        return self._blank(cells, pc.binary_length(cells).to_numpy() > MAX_CELL_BYTES, TOO_LARGE)

    def text(self) -> pa.LargeStringArray:
        cells = self.bounded()
        try:
            return cells.cast(pa.large_string())
        except pa.ArrowInvalid:
            bad = [cell.decode(errors="ignore").encode() != cell for cell in cells.to_pylist()]
            why = "is not UTF-8. Save the file as UTF-8, or give the source its `encoding`"
            return self._blank(cells, np.array(bad), why).cast(pa.large_string())

    def words(self) -> pa.LargeStringArray:
        return pc.utf8_trim_whitespace(self.text())

    def _blank(self, cells: pa.Array, bad: np.ndarray, why: str) -> pa.Array:
        if not bad.any():
            return cells
        self.reject(bad, f"which {why}.")
        return pc.if_else(bad, pa.scalar(b"", cells.type), cells)

    def numbers(self, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Values, and which cells have one."""
        cells = self.scalars()
        if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
            cells = self._number_text()
        present = flags(cells.is_valid())
        if pa.types.is_integer(cells.type) and dtype != "float32":
            with suppress(pa.ArrowInvalid):  # Else the cell that does not fit is named below.
                return cells.cast(dtype).fill_null(0).to_numpy().astype(np.int64), present
        values = cells.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
        if dtype == "float32":
            too_large = np.isfinite(values) & (np.abs(values) > np.finfo(np.float32).max)
            self.reject(too_large, "which is too large for float32.")
            return np.where(too_large, 0, values).astype(np.float32), present
        present = present & ~np.isnan(values)  # How pandas stores a gap among whole numbers.
        return self._whole(cells, np.where(present, values, 0), dtype), present

    def _whole(self, cells: pa.Array, values: np.ndarray, dtype: str) -> np.ndarray:
        limits = np.iinfo(dtype)
        bad = (values != np.floor(values)) | (values < limits.min) | (values > limits.max)
        large = np.flatnonzero(~bad & (np.abs(values) >= _EXACT_IN_FLOAT))
        whole = np.where(bad | (np.abs(values) >= _EXACT_IN_FLOAT), 0, values).astype(np.int64)
        for position, cell in zip(large, cells.take(large).to_pylist(), strict=True):
            exact = int(Decimal(cell))
            bad[position] = exact != Decimal(cell) or not limits.min <= exact <= limits.max
            whole[position] = 0 if bad[position] else exact
        self.reject(bad, f"which is not a whole number that fits {dtype}.")
        return whole

    def _number_text(self) -> pa.Array:
        text = self.words()
        with suppress(pa.ArrowInvalid):  # Most columns are plain, and Arrow can tell at once.
            if self.decimal != "," and pc.all(pc.is_finite(text.cast(pa.float64()))).as_py():
                self._note_styles({} if self.decimal else notation.point_styles(text), text)
                return text
        written, text = text, pc.utf8_lower(text)
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), pa.scalar(digit, text.type), text)
        text, styles = notation.to_plain(pc.replace_substring(text, "−", "-"), self.decimal)
        self._note_styles(styles, written)
        valid = flags(pc.match_substring_regex(text, _NUMBER))
        self.reject(~valid & ~flags(pc.is_in(text, pa.array(NO_NUMBER))), "which is not a number.")
        return pc.if_else(valid, text, pa.scalar(None, text.type))

    def _note_styles(self, styles: dict[str, np.ndarray], text: pa.Array) -> None:
        for style, chosen in styles.items():
            if self.rows is None and chosen.any():
                first = int(chosen.argmax())
                self.styles[style] = int(chosen.sum()), first, text[first].as_py()

    @property
    def holds_lists(self) -> bool:
        return is_list(self.cells.type)

    def list_text(self) -> pa.LargeStringArray:
        """Of a column whose lists, if it has any, are written as text."""
        is_mixed = self.cells.type == _MIXED
        return (replace(self, cells=self.cells.field("printed")) if is_mixed else self).words()

    def list_items(self) -> tuple["Column", np.ndarray]:
        """All items of a column that holds lists, and how many each row has."""
        cells, rows = self.cells, np.arange(len(self.cells))
        while is_list(cells.type):
            rows, cells = np.repeat(rows, ragged.lengths_of(cells)), cells.flatten()
        counts = np.bincount(rows, minlength=len(self.cells))
        return replace(self, cells=cells, rows=rows, decimal=None), counts

    def number_lists(self, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Flat values of lists, or of text such as `[1, 2]`, and how many each row has."""
        lists = self
        if not self.holds_lists:
            bare = pc.replace_substring_regex(self.list_text(), r"np\.\w+|[\[\](){}'\",]", " ")
            split = pc.utf8_split_whitespace(bare)
            filled = flags(pc.not_equal(split.flatten(), ""))
            rows = pc.list_parent_indices(split).to_numpy()[filled]
            counts = np.bincount(rows, minlength=len(split))
            lists = replace(self, cells=ragged.lists(split.flatten().filter(filled), counts))
        items, counts = lists.list_items()
        values, present = items.numbers(dtype)
        items.reject(~present, "which leaves a gap in a list of numbers.")
        return values, counts
