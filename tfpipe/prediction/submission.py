"""`--like`: predictions with the columns, ids and order of a sample submission."""

import posixpath
import sys
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from tfpipe.converter.inputs import inputs_of
from tfpipe.converter.readers.block import find_columns
from tfpipe.converter.sources import blocks_of, first_block
from tfpipe.features import cells
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.prediction.table import CELLS_PER_BLOCK, Block, Table
from tfpipe.spec.schema import Source
from tfpipe.tasks.base import Column

# A sample names a file by its path, its name, or its name without the type.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    posixpath.basename,
    lambda path: posixpath.splitext(posixpath.basename(path))[0],
)


class Sample:
    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.absolute(path)
        self._source = Source(files=(self.path,))
        self.columns = list(first_block(self._source, "", []).available)
        if not all(self.columns):
            raise UserError(f"{self.path} has a column without a name. Save it with index=False.")
        if len({*self.columns}) < len(self.columns):
            raise UserError(f"{self.path} names a column twice: {listing(self.columns)}.")

    def with_scores(self, asked: dict[str, str], scored: dict[str, Column]) -> dict[str, str]:
        """For some of its columns: the one asked for, or a target or class of its name."""
        places = find_columns(asked, self.columns)
        if foreign := [name for name in asked if name not in places]:
            raise UserError(
                f"{self.path} has no column {foreign[0]!r}, only {listing(self.columns)}."
            )
        chosen = {self.columns[place]: asked[name] for name, place in places.items()}
        names = list(scored)
        for short in (names, [name.partition(":")[2] for name in names]):
            left = [name for name in self.columns if name not in chosen]
            chosen |= {name: names[place] for name, place in find_columns(left, short).items()}
        return chosen

    def with_ids(
        self, asked: dict[str, str], strings: list[str], scored: Collection[str]
    ) -> dict[str, str]:
        """Its other columns are ids. The first may have any name if the rows have one string."""
        left = [name for name in self.columns if name not in asked]
        found = {name: strings[place] for name, place in find_columns(left, strings).items()}
        if len(strings) == 1 and not found and self.columns[0] in left:
            found[self.columns[0]] = strings[0]
        if unknown := [name for name in left if name not in found]:
            if unknown[0] == self.columns[0] and not strings:
                raise UserError(
                    f"The input has no {unknown[0]!r}, to match its rows with {self.path}."
                )
            raise self.unmatched(unknown[0], [*scored, *strings])
        return {name: (asked | found)[name] for name in self.columns}

    def unmatched(self, name: str, known: Collection[str]) -> UserError:
        return UserError(
            f"No prediction is called {name!r}, as a column of {self.path} is. Give --columns "
            f"{name}=OLD, where OLD is a column of the input or one of {listing(known)}."
        )

    def read(self, names: list[str]) -> dict[str, list[str]]:
        read: dict[str, list[str]] = {name: [] for name in names}
        for each in inputs_of((self._source,), ""):
            with each.named_in_errors():
                for block in blocks_of(each, names):
                    problems = dict(block.unreadable)
                    for name, values in block.columns.items():
                        read[name] += cells.Column(name, values, problems).text().to_pylist()
                    if problems:
                        raise UserError(problems[min(problems)])
        return read


@dataclass(frozen=True)
class Match:
    ids: dict[str, list[str]]
    """The sample's."""
    rows: np.ndarray
    """For each of its rows, that of the predictions."""

    @classmethod
    def of(cls, sample: Sample, own: dict[str, list]) -> "Match":
        """`own` are the predicted rows' ids, under the sample's names."""
        if not own:
            raise UserError(f"No column of {sample.path} is an id. Name it with --columns NEW=OLD.")
        ids = sample.read(list(own))
        wanted = list(zip(*([cell.strip() for cell in each] for each in ids.values()), strict=True))
        tries = []
        for spell in _SPELLINGS:
            keys = list(
                zip(*([spell(str(c).strip()) for c in each] for each in own.values()), strict=True)
            )
            places = {key: place for place, key in enumerate(keys)}
            tries.append((np.array([places.get(key, -1) for key in wanted]), keys, places))
            if tries[-1][0].min() >= 0:
                break
        rows, keys, places = max(tries, key=lambda each: (each[0] >= 0).sum())
        if len(lacking := np.flatnonzero(rows < 0)):
            raise UserError(
                f"The input lacks {len(lacking):,} of the {len(rows):,} ids in {sample.path}, "
                f"such as {listing(wanted[lacking[0]])}. Its own look like {listing(keys[0])}."
            )
        is_wanted = np.isin(lasts := np.array([places[key] for key in keys]), rows)
        if len(twice := np.flatnonzero(is_wanted & (lasts != np.arange(len(keys))))):
            raise UserError(
                f"The input has the id {listing(keys[twice[0]])} more than once. Keep one."
            )
        if others := int((~is_wanted).sum()):
            print(f"Rows that are not in the sample, and so left out: {others:,}.", file=sys.stderr)
        return cls(ids, rows)


@dataclass(frozen=True)
class Submission(Table):
    match: Match = field(kw_only=True)

    def __len__(self) -> int:
        return len(self.match.rows)

    def stays_as_written(self, column: str | None) -> bool:
        return column is None or column in self.match.ids

    def blocks(self, cells: int = CELLS_PER_BLOCK) -> Iterator[Block]:
        texts, scores = Table(self.scores, self.strings, self.gaps, self.columns).whole()
        rows, step = self.match.rows, 1 + cells // len(self.columns)
        texts = {name: [own[row] for row in rows] for name, own in texts.items()} | self.match.ids
        is_empty = np.isnan(scores.sum(axis=1))[rows]
        for own in texts.values():
            is_empty |= pa.array(own).is_null().to_numpy(zero_copy_only=False)
        if is_empty.any():
            first = [own[is_empty.argmax()] for own in self.match.ids.values()]
            raise UserError(
                f"A submission needs every row, but {int(is_empty.sum()):,} were skipped or empty, "
                f"such as {listing(first)}. Mend them in the input."
            )
        for start in range(0, len(rows), step):
            part = slice(start, start + step)
            yield {name: own[part] for name, own in texts.items()}, scores[rows[part]]
