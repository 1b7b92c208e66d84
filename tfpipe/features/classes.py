"""What `label` and `multilabel` share: cells that name classes, however they are spelled."""

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from tfpipe.errors import UserError, listing
from tfpipe.features.base import Feature
from tfpipe.features.cells import Column

MAX_CLASSES = 100_000

_DECIMAL = re.compile(r"[+-]?\d+[.,]\d*")
_NUMERIC = re.compile(r"-?\d+(\.\d+)?")
_THOUSANDS = re.compile(r"[1-9]\d{0,2},\d{3}")


def canonical(value: str) -> str:
    """`1`, `1.0`, `1,00` and `True` are one class; `007` and `1.10` stay as written."""
    if _DECIMAL.fullmatch(value) and not _THOUSANDS.fullmatch(value):
        whole, fraction = re.split("[.,]", value)
        return f"{whole}.{fraction}" if fraction.strip("0") else str(int(whole))
    return {"true": "1", "false": "0"}.get(value.lower(), unicodedata.normalize("NFC", value))


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


@dataclass(frozen=True, kw_only=True)
class Categorical(Feature):
    role = "class"

    classes: tuple[str, ...] | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None and not abs(self.threshold) <= np.finfo(np.float32).max:
            raise UserError(f"`threshold` must be a finite number, not {self.threshold}.")
        repeated = [key for key, n in Counter(map(canonical, self.names)).items() if n > 1]
        if repeated:
            raise UserError(f"`classes` lists {listing(repeated)} more than once.")

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes or ()

    def members(self, choice: str) -> list[str]:
        """The classes that one of `Encoded.choices` names."""
        raise NotImplementedError

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        """For each list of class numbers, the one class that it counts as in balancing."""
        raise NotImplementedError

    def number_of(self, values: list[str]) -> list[int]:
        """Class numbers; -1 for a value that is no class."""
        exact = {canonical(name): number for number, name in enumerate(self.names)}
        folded = Counter(_folded(key) for key in exact)
        loose = {_folded(key): n for key, n in exact.items() if folded[_folded(key)] == 1}
        return [exact.get(key, loose.get(_folded(key), -1)) for key in map(canonical, values)]

    def checked(self, column: Column) -> pa.DictionaryArray:
        """The column's cells, after rejecting those that are empty or name no class."""
        coded = column.words().dictionary_encode()
        values, codes = coded.dictionary.to_pylist(), coded.indices.to_numpy()
        empty = np.array([value in ("", "nan") for value in values], bool)
        column.reject(empty[codes], "but a label needs a value. Fill it in, or remove the row.")
        if self.classes:
            column.reject(
                (np.array(self.number_of(values)) < 0)[codes],
                f"but the spec's classes are {listing(self.classes)}. "
                "Add it to `classes`, or fix the row.",
            )
        return coded

    def with_classes(self, choices: list[str]) -> Self:
        """Settles `classes`, given the distinct choices of all splits."""
        if self.classes:
            return self
        seen = sorted({value for choice in choices for value in self.members(choice)})
        spellings = {canonical(value): value for value in seen}
        if len(spellings) > MAX_CLASSES:
            raise UserError(
                f"Feature {self.name!r} has over {MAX_CLASSES:,} classes. "
                "If it is an id, use `kind: string`; if a score, set `threshold`."
            )
        if all(map(_NUMERIC.fullmatch, spellings)):
            classes = sorted(spellings, key=float)
            if any("." in name for name in classes) and all(0 <= float(n) <= 1 for n in classes):
                raise UserError(
                    f"Feature {self.name!r} holds scores such as {listing(classes, 4)}. Set "
                    "`threshold: 0.5` to cut them into two classes, or list them in `classes`."
                )
            return replace(self, classes=tuple(classes))
        folded = Counter(_folded(key) for key in spellings)
        if twins := [key for key in spellings if folded[_folded(key)] > 1]:
            raise UserError(
                f"Feature {self.name!r} holds {listing(twins)}, which differ "
                "only in letter case or width. "
                "List `classes` in the spec: one spelling merges them, both keep them apart."
            )
        return replace(self, classes=tuple(sorted(spellings.values())))
