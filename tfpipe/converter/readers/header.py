"""Where a delimited file's rows start, what divides their cells, and their columns' names."""

import csv
import io
import itertools
import re
from collections.abc import Collection
from dataclasses import dataclass

from tfpipe.converter.readers.block import fold_name
from tfpipe.features.classes import is_gap, is_number
from tfpipe.plumbing.errors import UserError, brief
from tfpipe.spec.schema import Source

DELIMITERS = ",\t;|"
NO_DELIMITER = "\x1f"

_LINES_SEARCHED = 100
_BYTES_SEARCHED = 1 << 20
_MOST_WIDE_TITLES = 3
_NAME = re.compile(r"([^\W\d][\w .:/-]{0,40})?")


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    size: int
    """Bytes before the first row."""
    is_spaced: bool
    """Whether a space follows each delimiter, as in a file that was typed."""


def find_header(start: bytes, source: Source, wanted: Collection[str], delimiters: str) -> Header:
    """The line and delimiter that show most of the wanted names. Titles above it are passed."""
    lines = start[:_BYTES_SEARCHED].splitlines(keepends=True)
    skipped = sum(map(len, lines[: source.skip_lines or 0]))
    lines = lines[source.skip_lines or 0 :][:_LINES_SEARCHED]
    if start.startswith(b"__label__"):
        raise UserError(
            "it is in fastText's format, where a space ends the label. Make it a TSV with: "
            r"sed -E 's/^__label__(\S+) /\1\t/'"
        )
    given = list(source.header or ())
    sought = set(map(fold_name, given or wanted))
    readings = [each for mark in delimiters for each in _readings(lines, mark, sought)]
    if not readings:
        raise UserError("no header or row was found at the start of the file.")
    matched, number, _, names, delimiter = max(readings, key=lambda reading: reading[:3])
    size = skipped + sum(map(len, lines[: 1 - number]))
    if given and list(map(fold_name, names)) != list(map(fold_name, given)):
        fitting = [
            mark for mark in delimiters for line in lines if len(_cells(line, mark)) == len(given)
        ]
        delimiter, size = max(delimiters, key=fitting.count), skipped
        if source.skip_lines is None and len(given) > 1:
            _check_has_no_header(_rows(start[size:], delimiter), given)
    elif not matched and b"\0" in lines[0]:
        raise UserError(
            "line 1 is not UTF-8 text. Save the file as UTF-8, or give the source its `encoding` "
            "(utf-16 for a spreadsheet's 'Unicode text')."
        )
    names = given or names
    is_spaced = size > skipped and lines[-number].count(f"{delimiter} ".encode()) == len(names) - 1
    rows = _rows(start[size:], delimiter) if len(names) > 1 else []
    if not given and {len(row) for row in rows} == {len(names) + 1}:
        if not any(row[-1] for row in rows):
            names = [*names, ""]  # Each row ends with a delimiter.
        elif start[size:].startswith(b'"') and lines[-number].startswith(b'"'):
            names = ["row.names", *names]  # R's `write.table` gives that column no header.
    if len(names) == 1:
        return Header(names, NO_DELIMITER, size, False)
    return Header(names, delimiter, size, is_spaced)


def _cells(line: bytes, delimiter: str) -> list[str]:
    return next(iter(_rows(line, delimiter)), [])


def _rows(text: bytes, delimiter: str) -> list[list[str]]:
    """Some whole rows from the start."""
    stream = io.StringIO(text[:_BYTES_SEARCHED].decode(errors="replace"), newline="")
    try:
        reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True)
        rows = list(itertools.islice(filter(any, reader), _LINES_SEARCHED))
    except csv.Error:
        return []
    return rows if len(text) <= _BYTES_SEARCHED else rows[:-1]


def _readings(lines: list[bytes], delimiter: str, sought: set[str]) -> list[tuple]:
    """The lines that may be the header. One below a row as wide as itself is a row too."""
    readings: list[tuple] = []
    widths: list[int] = []
    for number, line in enumerate(lines):
        cells = _cells(line, delimiter)
        matched, width = len(sought.intersection(map(fold_name, cells))), sum(map(bool, cells))
        wide = sum(other >= width for other in widths)
        is_set_off = matched > 1 or (bool(widths) and not widths[-1])
        if width and wide <= _MOST_WIDE_TITLES * is_set_off:
            readings.append((matched, -number, len(cells), cells, delimiter))
        widths.append(width)
    return readings


def _check_has_no_header(rows: list[list[str]], given: list[str]) -> None:
    """A first row of words over a column of numbers, or of a few other words, is a header."""
    if len(rows) < 3 or len(first := rows[0]) != len(given) or not all(map(_NAME.fullmatch, first)):
        return
    for number, cell in enumerate(first):
        below = [row[number] for row in rows[1:] if len(row) == len(first)]
        is_uniform = all(map(is_number, below)) or 3 * len(set(below)) <= len(below)
        is_odd = is_uniform and not (cell in below or is_gap(cell) or is_number(cell))
        if is_odd or fold_name(cell) == fold_name(given[number]):
            raise UserError(
                f"its first line, {brief(first)}, looks like a header, but `header` is for a file "
                "without one. Add `skip_lines: 1` to pass it, or `skip_lines: 0` if it is a row."
            )
