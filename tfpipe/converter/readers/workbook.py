"""A sheet of an Excel or OpenDocument workbook, read as if it had been saved as CSV."""

import csv
import io
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from tfpipe.converter.readers import delimited
from tfpipe.converter.readers.block import Block, fold_name
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, check_choice, listing
from tfpipe.spec.schema import Source

MAX_WORKBOOK_BYTES = 256 << 20

_ROWS_SEARCHED = 100


def read(path: str, source: Source, wanted: Collection[str]) -> Iterator[Block]:
    import python_calamine

    if storage.info(path).size > MAX_WORKBOOK_BYTES:
        raise UserError(f"it is over {MAX_WORKBOOK_BYTES >> 20} MB. Save it as CSV or Parquet.")
    try:
        book = python_calamine.CalamineWorkbook.from_filelike(io.BytesIO(storage.read(path)))
        if source.sheet is not None:
            check_choice("sheet", source.sheet, book.sheet_names)
        names = book.sheet_names if source.sheet is None else [source.sheet]
        sheets = {name: book.get_sheet_by_name(name).to_python() for name in names}
    except python_calamine.CalamineError as error:
        raise UserError(f"it is no workbook that can be read ({error}).") from None
    sought = set(map(fold_name, wanted))
    found = {name: _shown(rows, sought) for name, rows in sheets.items() if rows}
    best = [name for name, count in found.items() if count == max(found.values())]
    if len(best) > 1:
        raise UserError(f"its sheets {listing(best)} fit alike. Give the source its `sheet`.")
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for name in best for row in sheets[name])
    plain = replace(source, delimiter=",", quoted=True)
    yield from delimited.read_stream(io.BytesIO(text.getvalue().encode()), plain, wanted, ",")


def _shown(rows: list[list], sought: set[str]) -> int:
    return len(sought & {fold_name(str(cell)) for row in rows[:_ROWS_SEARCHED] for cell in row})


def _cell(value: Any) -> Any:
    """A workbook keeps every number as a float."""
    return int(value) if type(value) is float and value.is_integer() else value
