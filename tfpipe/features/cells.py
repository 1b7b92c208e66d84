"""A source column, read as text, numbers or lists, with a reason for each cell that is none."""

from dataclasses import dataclass
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe import ragged
from tfpipe.errors import UserError, brief

MAX_CELL_BYTES = 16 << 20
TOO_LARGE = f"is over the limit of {MAX_CELL_BYTES >> 20} MB for one cell"

_NO_NUMBER = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
_NUMBER = r"^[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_DECIMAL_COMMA = r"^[+-]?\d*,\d+(e[+-]?\d+)?$"
_THOUSANDS = r"^[+-]?[1-9]\d{0,2}[,.]\d{3}$"
# Thousands marks that cannot be decimal marks: 1,250.25 and 1.250,25 and 1 250,25.
_GROUPED_FRACTIONS = [
    (r"^[+-]?\d{1,3}(,\d{3})+\.\d+$", ","),
    (r"^[+-]?\d{1,3}(\.\d{3})+,\d+$", r"\."),
    (r"^[+-]?\d{1,3}(\pZ\d{3})+([.,]\d+)?$", r"\pZ"),
]
_EXACT_IN_FLOAT = 2.0**53


def flags(array: pa.Array) -> np.ndarray:
    return array.fill_null(False).to_numpy(zero_copy_only=False)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


@dataclass(frozen=True)
class Column:
    name: str
    cells: pa.Array
    problems: dict[int, str]
    """Row -> why it cannot be converted. Shared by the columns of a chunk."""
    rows: np.ndarray | None = None
    """The row of each cell, when the cells are the items of lists."""

    def reject(self, bad: np.ndarray | list[int], why: str, limit: int = 60) -> None:
        """`bad` is a mask or positions; `why` continues "column 'x' holds 'y', "."""
        bad = np.asarray(bad)
        for position in (np.flatnonzero(bad) if bad.dtype == bool else bad).tolist():
            row = position if self.rows is None else int(self.rows[position])
            value = self.cells[position].as_py()
            if isinstance(value, list) and len(value) == 1:
                value = value[0]
            if isinstance(value, bytes) and len(value) < 4096 and b"\0" not in value:
                value = value.decode(errors="backslashreplace")
            shown = brief(value, limit) if isinstance(value, str) else brief(value)
            held = "is empty" if value in (None, "", []) else f"holds {shown}"
            self.problems.setdefault(row, f"column {self.name!r} {held}, {why}")

    def scalars(self) -> pa.Array:
        """One value a row. A list of one, as in a TFRecord, counts as that value."""
        cells = self.cells
        if is_list(cells.type):
            lengths = ragged.lengths_of(cells)
            self.reject(lengths > 1, "which is a list, not one value. Use another feature kind.")
            cells = cells.flatten().take(
                pa.array(ragged.offsets_of(lengths)[:-1], mask=lengths < 1)
            )
        if pa.types.is_nested(cells.type):
            raise UserError(
                f"column {self.name!r} has the type {self.cells.type}, which this feature's kind "
                "cannot hold. Flatten the column, or leave it out of the spec."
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
        text = pc.utf8_lower(self.words())
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), pa.scalar(digit, text.type), text)
        for pattern, mark in _GROUPED_FRACTIONS:
            if (grouped := flags(pc.match_substring_regex(text, pattern))).any():
                text = pc.if_else(grouped, pc.replace_substring_regex(text, mark, ""), text)
        commas = flags(pc.match_substring_regex(text, _DECIMAL_COMMA))
        if commas.any():
            # 1,234 is a fraction only beside cells such as 0,5, and there 1.234 is in doubt.
            grouped = flags(pc.match_substring_regex(text, _THOUSANDS))
            doubtful = grouped & (~commas if (commas & ~grouped).any() else commas)
            self.reject(doubtful, "whose mark may be decimal or for thousands. Save plain numbers.")
            text = pc.if_else(commas, pc.replace_substring(text, ",", "."), text)
        valid = flags(pc.match_substring_regex(text, _NUMBER))
        self.reject(~valid & ~flags(pc.is_in(text, pa.array(_NO_NUMBER))), "which is not a number.")
        return pc.if_else(valid, text, pa.scalar(None, text.type))

    def items(self, separator: str | None = None) -> tuple["Column", np.ndarray]:
        """All items of list cells, or of text such as `[1, 2]`, and how many each row has."""
        cells = self.cells
        if is_list(cells.type) and separator and ragged.lengths_of(cells).max() <= 1:
            cells = self.scalars()
        if not is_list(cells.type):
            text = self.words()
            # A list as Python or JSON prints it.
            printed = pc.match_substring_regex(text, r"(?s)^\[.*\]$")
            text = pc.if_else(printed, pc.replace_substring_regex(text, r"[\[\]'\"]", ""), text)
            if separator:
                cells = pc.split_pattern(text, separator)
            else:
                cells = pc.utf8_split_whitespace(pc.replace_substring(text, ",", " "))
            parts = pc.utf8_trim_whitespace(cells.flatten())
            filled = flags(pc.not_equal(parts, ""))
            rows = pc.list_parent_indices(cells).to_numpy()[filled]
            cells = ragged.lists(parts.filter(filled), np.bincount(rows, minlength=len(cells)))
        rows = np.arange(len(self.cells))
        while is_list(cells.type):
            rows, cells = np.repeat(rows, ragged.lengths_of(cells)), cells.flatten()
        counts = np.bincount(rows, minlength=len(self.cells))
        return Column(self.name, cells, self.problems, rows), counts

    def number_lists(self, dtype: str) -> tuple[np.ndarray, np.ndarray]:
        """Flat values, and how many each row has."""
        items, counts = self.items()
        values, present = items.numbers(dtype)
        items.reject(~present, "which leaves a gap in a list of numbers.")
        return values, counts
