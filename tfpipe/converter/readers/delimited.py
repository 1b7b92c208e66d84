"""CSV and TSV. Every cell stays the bytes that were written; features give them meaning."""

import codecs
import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from tfpipe.converter.readers.block import (
    BLOCK_BYTES,
    MAX_ROW_BYTES,
    Block,
    find_columns,
    open_text,
)
from tfpipe.converter.readers.header import DELIMITERS, Header, find_header
from tfpipe.features.cells import TOO_LARGE, flags
from tfpipe.plumbing.errors import UserError, brief
from tfpipe.spec.schema import Source


class _Quoting:
    """Arrow's parser accepts any quoting, so one stray quote would merge rows unnoticed."""

    def __init__(self, delimiter: str, is_spaced: bool = False, is_escaped: bool = False) -> None:
        mark = re.escape(delimiter)
        edge = mark + r"\r\n"
        cell_start = rf"(?:(?<![^{edge}])|(?<={mark} ))" if is_spaced else rf"(?<![^{edge}])"
        inside = r'(?:[^"\\]++|\\[\s\S]|"")*+' if is_escaped else r'[^"]*+(?:""[^"]*+)*+'
        quoted = rf'{cell_start}"{inside}"'
        cells = rf'(?:[^"\r\n]++|{quoted}(?=[{edge}])|(?!{cell_start})")*+'
        self.spaces = re.compile(rf"({quoted})|({mark}) ".encode())
        self.rows = re.compile(rf"(?:{cells}[\r\n])*+".encode())
        self.broken = re.compile(rf"{cells}{quoted}[^{edge}]".encode())
        self.open = re.compile(rf'{cells}"'.encode())


def read(
    path: str, source: Source, wanted: Collection[str], delimiter: str, is_prose: bool = False
) -> Iterator[Block]:
    with open_text(path, source.encoding) as stream:
        yield from read_stream(stream, source, wanted, delimiter, is_prose)


def read_stream(
    stream: Any, source: Source, wanted: Collection[str], delimiter: str, is_prose: bool = False
) -> Iterator[Block]:
    """With `is_prose`, a single column is plain lines."""
    start = stream.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
    if not start.strip():
        return
    choices = source.delimiter or delimiter + DELIMITERS.replace(delimiter, "")
    header = find_header(start, source, wanted, choices)
    positions = find_columns(wanted, header.names)
    body, is_single = start[header.size :], len(header.names) == 1
    quoted = source.quoted
    if quoted is None and (header.delimiter == "\t" or (is_single and delimiter == "\t")):
        is_all = len(start) < BLOCK_BYTES - 3
        quoted = not (is_single and is_prose) and (
            bool(source.escaped) or _is_quoted_tsv(body, is_all)
        )
    source = replace(source, quoted=quoted is not False)
    quoting = _Quoting(header.delimiter, header.is_spaced, bool(source.escaped))
    lines, rows = start.count(b"\n", 0, header.size), 0
    for text in _whole_rows(body, stream, quoting if source.quoted else None, lines):
        if header.is_spaced and source.quoted:
            text = quoting.spaces.sub(rb"\1\2", text)
        block, count = _parse(text, header, positions, source, rows)
        rows += count
        yield block


def _is_quoted_tsv(body: bytes, is_all: bool) -> bool:
    """TSV comes in two kinds: quoted like CSV, and plain, where a quote is a character."""
    quoting, body = _Quoting("\t"), body + b"\n" * is_all
    end = quoting.rows.match(body).end()  # type: ignore[union-attr]
    if re.search(rb'(?:^|[\t\n])"[^"]*""', body[:end]):
        return True
    if quoting.broken.match(body, end) or (is_all and end < len(body)):
        return False
    # Quotes that open in one full row and close in another are characters too.
    tabs = {line.count(b"\t") for line in body[:end].splitlines() if line}
    return len(tabs) > 1 or not re.search(
        rb'(?:^|[\t\n])"[^"\n\t]*\t[^"]*\n|\t"[^"\n]*\n[^"]*\t', body
    )


def _whole_rows(text: bytes, stream: Any, quoting: _Quoting | None, lines: int) -> Iterator[bytes]:
    while True:
        more = stream.read(BLOCK_BYTES)
        if not more:
            text = text and text.rstrip(b"\r\n") + b"\n"
        elif text.endswith(b"\r") and more.startswith(b"\n"):
            text, more = text + b"\n", more[1:] or stream.read(1) or b"\n"
        if quoting:
            end = quoting.rows.match(text).end()  # type: ignore[union-attr]
        else:
            end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
        if end:
            yield text[:end]
        lines += text.count(b"\n", 0, end)
        text = text[end:]
        if not more and not text:
            return
        is_stuck = not more or len(text) > MAX_ROW_BYTES
        place = f"line {lines + 1} ({brief(text[:80].decode(errors='replace'))})"
        if quoting and (quoting.broken.match(text) or (is_stuck and quoting.open.match(text))):
            if b'\\"' in text[: text.find(b"\n", text.find(b'"'))]:
                raise UserError(
                    f"{place} has a backslash before a quote, where CSV doubles the quote. "
                    "Give the source `escaped: true`."
                )
            raise UserError(
                f"{place} has a quoted cell that does not end where its closing quote should be"
                f"{f', or that {TOO_LARGE}' if len(text) > MAX_ROW_BYTES else ''}. Double each "
                "quote inside a cell, or set `quoted: false` if quotes are plain characters."
            )
        if is_stuck:
            raise UserError(f"{place} has a cell that {TOO_LARGE}.")
        text += more


def _parse(
    text: bytes, header: Header, positions: dict[str, int], source: Source, rows_before: int
) -> tuple[Block, int]:
    """The block, and how many rows `text` held, readable or not."""
    passed: list[int] = []
    narrow: list[int] = []
    unreadable = {}

    def note_ragged(row: Any) -> str:
        passed.append(row.number)
        if row.text.strip(DELIMITERS + ' "'):
            unreadable[rows_before + row.number] = (
                f"it has {row.actual_columns} cells, but the header has {row.expected_columns}: "
                f"{brief(row.text)}. Quote any cell that holds {header.delimiter!r}."
            )
        elif header.delimiter in row.text:
            narrow.append(rows_before + row.number)
        return "skip"

    keys = [str(number) for number in range(len(header.names))]
    table = arrow_csv.read_csv(
        pa.py_buffer(text),
        arrow_csv.ReadOptions(column_names=keys, use_threads=False, block_size=len(text) + 1),
        arrow_csv.ParseOptions(
            delimiter=header.delimiter,
            quote_char='"' if source.quoted else False,
            escape_char="\\" if source.escaped else False,
            newlines_in_values=True,
            ignore_empty_lines=len(keys) > 1,  # In a single column, that is how an empty row looks.
            invalid_row_handler=note_ragged,
        ),
        arrow_csv.ConvertOptions(
            column_types=dict.fromkeys(keys, pa.binary()),
            null_values=[""],
            strings_can_be_null=len(keys) == 1,
            quoted_strings_can_be_null=False,
        ),
    )
    count = len(table) + len(passed)
    numbers = rows_before + np.delete(np.arange(1, count + 1), np.array(passed, int) - 1)
    # In a single column, an empty text in quotes or the column's name may be data.
    empty, repeats = np.flatnonzero(flags(table[0].is_null())), np.zeros(0, int)
    if len(keys) > 1:
        repeats = _rows_matching(table, [rf"^(\xEF\xBB\xBF)?\Q{name}\E$" for name in header.names])
        unreadable |= dict.fromkeys(numbers[repeats].tolist(), "it repeats the header. Remove it.")
        empty = _rows_matching(table, [r"^\s*$"] * len(keys))
    kept = np.delete(
        np.arange(len(table)), repeats if source.keep_empty_rows else np.union1d(empty, repeats)
    )
    columns = {name: table[number].combine_chunks() for name, number in positions.items()}
    if len(kept) < len(table):
        columns = {name: cells.take(kept) for name, cells in columns.items()}
    return Block(
        columns,
        header.names,
        numbers[kept],
        unreadable=unreadable,
        empty=frozenset(numbers[empty].tolist() + narrow),
        is_text=True,
        has_semicolons=header.delimiter == ";",
    ), count


def _rows_matching(table: pa.Table, patterns: list[str]) -> np.ndarray:
    rows = np.arange(len(table))
    for column, pattern in zip(table.columns, patterns, strict=True):
        if len(rows):
            cells = column if len(rows) == len(table) else column.take(rows)
            rows = rows[flags(pc.match_substring_regex(cells, pattern))]
    return rows
