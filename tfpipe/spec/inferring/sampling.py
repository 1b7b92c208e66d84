"""Rows from all over a table, since its first rows may all be of one class or language."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.converter.inputs import inputs_of
from tfpipe.converter.readers.block import fold_name
from tfpipe.converter.sources import blocks_of, first_block
from tfpipe.plumbing import hashing
from tfpipe.spec.schema import Source

_SAMPLE_ROWS = 10_000
_MOST_CELLS = 1_000_000
_MOST_CHARACTERS = 8000


@dataclass(frozen=True)
class Sample:
    rows: int
    """In the whole table."""
    columns: dict[str, list]
    """A cell is text, which is empty for a gap, a list of such, or the start of a file's bytes."""


def sample_of(source: Source, base: str, hints: list[str]) -> Sample:
    """`hints` are column names that help to find the header."""
    available = first_block(source, base, hints).available
    spellings = Counter(map(fold_name, available))
    names = [name for name in available if name and spellings[fold_name(name)] == 1]
    most, rows, stride = min(_SAMPLE_ROWS, _MOST_CELLS // max(len(names), 1)), 0, 1
    draws, columns = np.zeros(0, np.uint64), {name: [] for name in names}  # type: ignore[var-annotated]
    for each in inputs_of((source,), base):
        with each.named_in_errors():
            for block in blocks_of(each, names):
                own = hashing.scramble(rows + 1 + np.arange(len(block.numbers)), 0)
                rows += len(own)
                while rows > most * stride:
                    stride *= 2
                old, new = (np.flatnonzero(each % stride == 0) for each in (draws, own))
                draws = np.concatenate([draws[old], own[new]])
                for name, cells in columns.items():
                    found = block.columns.get(name)
                    added = [None] * len(new) if found is None else found.take(new).to_pylist()
                    columns[name] = [cells[n] for n in old] + list(map(_plain, added))
    return Sample(rows, columns)


def _plain(cell: Any) -> Any:
    if isinstance(cell, dict):
        parts = (cell.get(key) for key in ("bytes", "path", "printed"))
        return _plain(next(filter(None, parts), None))
    if isinstance(cell, list):
        return list(map(_plain, cell[:_MOST_CHARACTERS]))
    if isinstance(cell, bytes):
        if b"\0" in cell[:100]:
            return cell[:200]
        cell = cell[:_MOST_CHARACTERS].decode(errors="replace")
    return "" if cell is None else str(cell)[:_MOST_CHARACTERS].strip()
