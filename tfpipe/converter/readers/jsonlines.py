"""JSON Lines. Numbers stay as written, so that an id such as 1e5 survives."""

import codecs
import functools
import json
from collections.abc import Collection, Iterator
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
from tfpipe.errors import UserError, brief
from tfpipe.features.cells import TOO_LARGE
from tfpipe.spec import Source

_decode = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None).decode


def read(path: str, source: Source, wanted: Collection[str]) -> Iterator[Block]:
    @functools.lru_cache(maxsize=1024)
    def keys_for(keys: tuple[str, ...]) -> dict[str, str]:
        available.update(dict.fromkeys(keys))
        return {name: keys[number] for name, number in find_columns(wanted, keys).items()}

    available: dict[str, None] = {}
    present: set[str] = set()
    with open_text(path, source.encoding) as stream:
        for first, lines in _line_blocks(stream):
            rows: dict[int, dict] = {}
            unreadable = {}
            for number, line in enumerate(lines, first):
                try:
                    if line.strip():
                        row = _parse(line.removeprefix(codecs.BOM_UTF8))
                        rows[number] = {n: row[key] for n, key in keys_for(tuple(row)).items()}
                except ValueError as error:
                    unreadable[number] = str(error)
            present.update(*rows.values())
            columns = {
                name: _column(
                    [row.get(name) for row in rows.values()], name, list(rows), unreadable
                )
                for name in present
            }
            kept = np.array([number not in unreadable for number in rows], bool)
            columns = {name: cells.filter(kept) for name, cells in columns.items()}
            yield Block(
                columns, list(available), np.array(list(rows), int)[kept], "line", unreadable
            )


def _line_blocks(stream: Any) -> Iterator[tuple[int, list[bytes]]]:
    first = 1
    while text := stream.read(BLOCK_BYTES):
        rest = stream.readline(MAX_ROW_BYTES)
        lines = (text + rest).splitlines()
        if len(rest) == MAX_ROW_BYTES:
            raise UserError(f"line {first + len(lines) - 1} has a cell that {TOO_LARGE}.")
        yield first, lines
        first += len(lines)


def _parse(line: bytes) -> dict[str, Any]:
    try:
        row = _decode(line.decode())
    except UnicodeDecodeError:
        raise ValueError(
            "it is not UTF-8. Save the file as UTF-8, or give the source its `encoding`."
        ) from None
    except (json.JSONDecodeError, RecursionError):
        row = None
    if not isinstance(row, dict):
        shown = brief(line[:200].decode(errors="replace"))
        raise ValueError(f"{shown} is not a JSON object. JSON Lines has one whole object a line.")
    return row


def _column(values: list, name: str, numbers: list[int], unreadable: dict[int, str]) -> pa.Array:
    """Text, or lists of text if any cell is a list."""
    try:
        return pa.array(values, pa.large_string())
    except (pa.ArrowException, UnicodeEncodeError):
        pass
    cells = []
    for number, value in zip(numbers, values, strict=True):
        try:
            cells.append([] if value is None else list(_leaves(value)))
        except (TypeError, UnicodeEncodeError, RecursionError):
            unreadable[number] = f"{name!r} holds {brief(value)}, which no feature kind can hold."
            cells.append([])
    return pa.array(cells, pa.large_list(pa.large_binary()))


def _leaves(value: Any) -> Iterator[bytes | None]:
    if isinstance(value, list):
        for item in value:
            yield from _leaves(item)
    elif isinstance(value, dict):
        raise TypeError
    elif isinstance(value, bool):
        yield b"true" if value else b"false"
    else:
        yield None if value is None else value.encode()
