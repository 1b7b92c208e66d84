"""JSON Lines, and JSON as pandas saves a table. Numbers stay as written, so an id 1e5 survives."""

import codecs
import itertools
import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe.converter.readers.block import (
    BLOCK_BYTES,
    MAX_ROW_BYTES,
    Block,
    find_columns,
    open_text,
)
from tfpipe.features.cells import TOO_LARGE, mixed_cells
from tfpipe.plumbing.errors import UserError, brief
from tfpipe.spec.schema import Source

MAX_DOCUMENT_BYTES = 1 << 30

_DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda word: None if word == "NaN" else word
)
_ROWS_SEARCHED = 100
_NOT_UTF_8 = "it is not UTF-8. Save the file as UTF-8, or give the source its `encoding`."
_ABSENT = object()

Rows = tuple[dict[int, dict], dict[int, str]]
"""Objects by their place, and why other places hold none."""


def read(path: str, source: Source, wanted: Collection[str], has_lines: bool) -> Iterator[Block]:
    """`has_lines` is what the file's name says. A name that ends in .json says neither."""
    with open_text(path, source.encoding) as stream:
        start = stream.read(BLOCK_BYTES).removeprefix(codecs.BOM_UTF8)
        first, _, rest = start.lstrip().partition(b"\n")
        is_lines = bool(rest.strip() or has_lines) and isinstance(_parse_line(first), dict)
        if is_lines or (has_lines and first.strip() != b"{" and not first.startswith(b"[")):
            unit, parts = "line", _by_line(start, stream)
        else:
            unit, parts = "row", _of_document(start + stream.read(MAX_DOCUMENT_BYTES), wanted)
        paths: dict[str, tuple[str, ...]] = {}
        for rows, unreadable in parts:
            paths |= {key: (key,) for key in dict.fromkeys(itertools.chain(*rows.values()))}
            for row in itertools.islice(rows.values(), _ROWS_SEARCHED):
                paths |= {".".join(path): path for path in _inner_paths(row, ())}
            yield _block(rows, unreadable, paths, wanted, unit)


def _by_line(text: bytes, stream: Any) -> Iterator[Rows]:
    first = 1
    while text:
        rest = stream.readline(MAX_ROW_BYTES)
        lines = (text + rest).splitlines()
        if len(rest) == MAX_ROW_BYTES:
            raise UserError(f"line {first + len(lines) - 1} has a cell that {TOO_LARGE}.")
        parsed = {n: _parse_line(line) for n, line in enumerate(lines, first) if line.strip()}
        yield _objects(parsed)
        first, text = first + len(lines), stream.read(BLOCK_BYTES)


def _objects(parsed: dict[int, Any]) -> Rows:
    bad = {place: row for place, row in parsed.items() if type(row) is not dict}
    for place in bad:
        del parsed[place]
    return parsed, {
        place: str(row) if isinstance(row, ValueError) else f"{brief(row)} is not a JSON object."
        for place, row in bad.items()
    }


def _parse_line(line: bytes) -> Any:
    """Its value, or a ValueError that says why it has none."""
    try:
        return _DECODER.decode(line.decode().removeprefix("\ufeff"))
    except UnicodeDecodeError:
        return ValueError(_NOT_UTF_8)
    except (json.JSONDecodeError, RecursionError):
        shown = brief(line[:200].decode(errors="replace"))
        return ValueError(f"{shown} is not a JSON object. JSON Lines has one whole object a line.")


def _of_document(content: bytes, wanted: Collection[str]) -> Iterator[Rows]:
    if len(content) >= MAX_DOCUMENT_BYTES:
        raise UserError("it is one JSON value of over 1 GB. Save it as JSON Lines or Parquet.")
    values, end = [], 0
    try:
        text = content.decode()
        while (end := json.decoder.WHITESPACE.match(text, end).end()) < len(text):  # type: ignore
            value, end = _DECODER.raw_decode(text, end)
            values.append(value)
    except UnicodeDecodeError:
        raise UserError(_NOT_UTF_8) from None
    except (json.JSONDecodeError, RecursionError) as error:
        raise UserError(f"it is not valid JSON: {error}.") from None
    rows = _rows_in(values[0], wanted) if len(values) == 1 else values
    step = max(1, BLOCK_BYTES * len(rows) // max(len(content), 1))
    for start in range(0, len(rows), step):
        yield _objects(dict(enumerate(rows[start : start + step], start + 1)))


def _rows_in(document: Any, wanted: Collection[str]) -> list:
    """A list of objects, perhaps under one key, or another of the forms of pandas' `to_json`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if document.keys() - {"index"} == {"columns", "data"}:
        with suppress(TypeError, ValueError):
            return [dict(zip(document["columns"], row, strict=True)) for row in document["data"]]
    lists = {k: v for k, v in document.items() if isinstance(v, list) and v and type(v[0]) is dict}
    if lists and not find_columns(wanted, list(document)):
        if len(lists) > 1:
            raise UserError(f"it holds several tables, {brief(list(lists))}. Save each as a file.")
        return next(iter(lists.values()))
    if all(isinstance(each, list) for each in values) and len(set(map(len, values))) == 1:
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if values and all(isinstance(each, dict) for each in values):
        if find_columns(wanted, list(values[0])) or all(map(str.isdigit, document)):
            return values
        places = dict.fromkeys(itertools.chain(*values))
        return [{key: cells[n] for key, cells in document.items() if n in cells} for n in places]
    return [document]


def _inner_paths(row: dict, above: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    for key, value in row.items():
        if above:
            yield (*above, key)
        if type(value) is dict:
            yield from _inner_paths(value, (*above, key))


def _block(
    rows: dict[int, dict],
    unreadable: dict[int, str],
    paths: dict[str, tuple[str, ...]],
    wanted: Collection[str],
    unit: str,
) -> Block:
    available, places, columns, absent = list(paths), list(rows), {}, {}
    for name, number in find_columns(wanted, available).items():
        top, *inner = paths[available[number]]
        values = [row.get(top, _ABSENT) for row in rows.values()]
        for key in inner:
            values = [each.get(key, _ABSENT) if type(each) is dict else _ABSENT for each in values]
        if _ABSENT in values:
            absent[name] = [n for n, each in zip(places, values, strict=True) if each is _ABSENT]
            values = [None if each is _ABSENT else each for each in values]
        columns[name] = _column(values, name, places, unreadable)
    kept = ~np.isin(places, list(unreadable))
    columns = {name: cells if kept.all() else cells.filter(kept) for name, cells in columns.items()}
    numbers = np.array(places, int)[kept]
    return Block(columns, available, numbers, unit, unreadable, absent=absent, is_text=True)


def _column(values: list, name: str, places: list[int], unreadable: dict[int, str]) -> pa.Array:
    """Text, lists of text, or both."""
    with suppress(pa.ArrowException, UnicodeEncodeError):
        return pa.array(values, pa.large_string())
    cells: list = []
    for place, value in zip(places, values, strict=True):
        try:
            cells.append(list(_leaves(value)) if isinstance(value, list) else next(_leaves(value)))
        except (TypeError, RecursionError):
            unreadable[place] = (
                f"{name!r} holds {brief(value)}, which no feature kind can hold. "
                f"Name a key within it, as in `column: {name}.KEY`."
            )
            cells.append(None)
    kinds = set(map(type, cells)) - {type(None)}
    if kinds == {str, list}:
        return mixed_cells(cells)
    return pa.array(cells, pa.large_list(pa.large_string()) if list in kinds else pa.large_string())


def _leaves(value: Any) -> Iterator[str | None]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, dict):
        raise TypeError
    elif isinstance(value, bool):
        yield "true" if value else "false"
    elif value is None or value.isascii():
        yield value
    else:  # Text that was cut inside an emoji ends in half a character, which becomes U+FFFD.
        yield value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
