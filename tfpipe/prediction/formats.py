"""A table of predictions as a file: CSV or Parquet."""

import re
import sys
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.plumbing import ragged
from tfpipe.prediction.table import Table

# What a spreadsheet would run. A sign before a plain word or number, as in the id -7fa3, is not.
_FORMULA = re.compile(r"\s*(=|[+\-@](?![\w.-]*$))")
_NEEDS_QUOTES = re.compile(r'[",\r\n]')
_CELLS_PER_ROW_GROUP = 1 << 22
_MARK = {b"tfpipe": b"predictions"}


def write_csv(table: Table, file: Any) -> None:
    guarded = 0

    def as_cell(value: str | int | None, column: str | None = None) -> str:
        nonlocal guarded
        text = "" if value is None else str(value)
        if _FORMULA.match(text) and not table.stays_as_written(column):
            text, guarded = f"'{text}", guarded + 1
        return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text

    file.write(f"{','.join(map(as_cell, table.columns))}\r\n".encode())
    order = None
    for texts, scores in table.blocks():
        if order is None:
            places = {name: number for number, name in enumerate([*texts, *table.numbers])}
            order = np.array([places[name] for name in table.columns])
        by_column = [
            pa.array([as_cell(c, n) for c in own], pa.string()) for n, own in texts.items()
        ]
        numbers = pa.array(scores.T.ravel(), from_pandas=True).cast(pa.string()).fill_null("")
        rows = np.arange(len(scores))
        cells = pa.concat_arrays([*by_column, numbers]).take(
            (rows[:, None] + order * len(rows)).ravel()
        )
        lines = pc.binary_join(ragged.lists(cells, np.full(len(rows), len(order))), ",")
        # A reader would pass over an empty line.
        file.write("".join((line or '""') + "\r\n" for line in lines.to_pylist()).encode())
    if guarded:
        print(
            f"Cells that got a leading ', so that no spreadsheet runs them: {guarded:,}. "
            "To keep them as they are, write a .parquet file.",
            file=sys.stderr,
        )


def write_parquet(table: Table, file: Any) -> None:
    from pyarrow import parquet

    types = dict.fromkeys(table.numbers, pa.float32()) | table.types
    schema = pa.schema([(name, types.get(name, pa.string())) for name in table.columns], _MARK)
    with parquet.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for texts, scores in table.blocks(_CELLS_PER_ROW_GROUP):
            columns = texts | dict(zip(table.numbers, np.ascontiguousarray(scores.T), strict=True))
            arrays = [pa.array(columns[each.name], each.type, from_pandas=True) for each in schema]
            writer.write_table(pa.Table.from_arrays(arrays, schema=schema))


def is_parquet_of_predictions(file: Any) -> bool:
    from pyarrow import parquet

    try:
        return _MARK.items() <= (parquet.read_schema(file).metadata or {}).items()
    except pa.ArrowInvalid:
        return False
