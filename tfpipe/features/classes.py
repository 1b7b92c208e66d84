"""What `label` and `multilabel` share: cells that name classes, however they are spelled."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa

from tfpipe.features.base import Feature
from tfpipe.features.cells import NO_NUMBER, Column
from tfpipe.plumbing.errors import UserError, listing

MAX_CLASSES = 100_000

# With a zero in front, or a comma that may mark thousands, it is a code.
_NUMBER = re.compile(r"(?![1-9]\d{0,2},\d{3}$)([+-]?(?:0|[1-9]\d*))(?:[.,](\d*))?")
_DIGITS = re.compile(r"-?\d+(\.\d+)?")
_TRUTH = {"true": "1", "false": "0"}
# As R, pandas, SQL and spreadsheets write a gap. "None" and "unknown" are often real classes.
_GAPS = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"}


def is_number(value: str) -> bool:
    return bool(_NUMBER.fullmatch(value)) or value.lower() in _TRUTH


def as_number(value: str) -> str:
    """`1`, `1.0`, `1,00` and `True` are one class; `1.10` stays as written."""
    if found := _NUMBER.fullmatch(value):
        return f"{found[1]}.{found[2]}" if (found[2] or "").strip("0") else str(int(found[1]))
    return _TRUTH.get(value.lower(), value)


def is_gap(value: str) -> bool:
    """Whether it stands for no value, unless it is known to be a class."""
    return value in _GAPS or value.lower() in (*NO_NUMBER, "-", "-1", "-1.0")


def _spelling(values: Collection[str]) -> Callable[[str], str]:
    """A column that is not all numbers stays as typed, so the codes 250.0 and 250.00 are two."""
    if all(map(is_number, values)):
        return as_number
    return lambda value: unicodedata.normalize("NFC", value)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().removesuffix(".")


def _without_gaps(values: set[str]) -> set[str]:
    if (
        all(map(is_number, others := {v for v in values if is_number(v) or not is_gap(v)}))
        and others
    ):
        return others
    kept = values - _GAPS
    is_code = kept and all(len(value) == 2 for value in kept)  # Namibia, or North America.
    return kept | (values & {"NA"} if is_code else set())


@dataclass(frozen=True, kw_only=True)
class Categorical(Feature):
    role = "class"

    classes: tuple[str, ...] | None = None
    threshold: float | None = None
    missing: bool | None = None
    """Whether a cell may be empty. Training and scores then pass over it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.threshold is not None and not abs(self.threshold) <= np.finfo(np.float32).max:
            raise UserError(f"`threshold` must be a finite number, not {self.threshold}.")
        spelled = Counter(map(_spelling(self.names), self.names))
        if repeated := [key for key, n in spelled.items() if n > 1]:
            raise UserError(f"`classes` lists {listing(repeated)} more than once.")

    @property
    def names(self) -> tuple[str, ...]:
        return self.classes or ()

    @property
    def score(self) -> str:
        return f"{self.name}/score"

    def members(self, choice: str) -> list[str]:
        """The classes that one of `Encoded.choices` names."""
        raise NotImplementedError

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        """For each list of class numbers, the one class that it counts as in balancing."""
        raise NotImplementedError

    def number_of(self, values: list[str]) -> list[int]:
        """Class numbers; -1 for a value that is no class."""
        spell = _spelling(self.names)
        exact = {spell(name): number for number, name in enumerate(self.names)}
        folded = Counter(_folded(key) for key in exact)
        loose = {_folded(key): n for key, n in exact.items() if folded[_folded(key)] == 1}
        return [exact.get(key, loose.get(_folded(key), -1)) for key in map(spell, values)]

    def check(
        self,
        column: Column,
        values: list[str],
        codes: np.ndarray,
        is_checked: np.ndarray | bool = True,
    ) -> None:
        """Rejects the cells that name no class. `codes` say which of `values` each holds."""
        column.reject(
            (np.array([not value for value in values], bool) & is_checked)[codes],
            "but a label needs a value. Fill it in, leave such rows out with --on-error skip, "
            "or keep them with `missing: true`.",
        )
        if self.classes:
            foreign = (np.array(self.number_of(values)) < 0) & is_checked
            column.reject(
                (foreign & np.array(list(map(is_gap, values)), bool))[codes],
                "which marks a missing label. Fill it in, leave such rows out with "
                "--on-error skip, or list it in `classes`.",
            )
            column.reject(
                foreign[codes],
                f"but the classes are {listing(self.classes)}. "
                "List it in `classes`, or fix the row.",
            )

    def words(self, column: Column) -> pa.Array:
        """The cells, or the names that their file gives to their numbers."""
        words = column.words()
        if not column.class_names or (self.classes and all(map(is_number, self.classes))):
            return words
        coded, names = words.dictionary_encode(), dict(enumerate(column.class_names))
        named = [names.get(int(v), v) if v.isdigit() else v for v in coded.dictionary.to_pylist()]
        return pa.array(named, words.type).take(coded.indices)

    def with_classes(self, choices: list[str]) -> Self:
        """Settles `classes`, given the distinct choices of the training data."""
        if self.classes:
            return self
        seen = _without_gaps({value for choice in choices for value in self.members(choice)})
        if not seen:
            raise UserError(
                f"Feature {self.name!r} has no value in the training data. Check its column."
            )
        names = set(map(_spelling(seen), seen))
        if len(names) > MAX_CLASSES:
            raise UserError(
                f"Feature {self.name!r} has over {MAX_CLASSES:,} classes. "
                "If it is an id, use `kind: string`; if a score, set `threshold`."
            )
        if all(map(_DIGITS.fullmatch, names)):
            classes = sorted(sorted(names), key=float)
            if any("." in name for name in classes) and all(0 <= float(n) <= 1 for n in classes):
                raise UserError(
                    f"Feature {self.name!r} holds scores such as {listing(classes, 4)}. Set "
                    "`threshold: 0.5` to cut them into two classes, or list them in `classes`."
                )
            return replace(self, classes=tuple(classes))
        folded = Counter(map(_folded, names))
        if twins := [name for name in sorted(names) if folded[_folded(name)] > 1]:
            raise UserError(
                f"Feature {self.name!r} holds {listing(twins)}, which differ "
                "only in letter case, width or a full stop. "
                "List `classes` in the spec: one spelling merges them, both keep them apart."
            )
        return replace(self, classes=tuple(sorted(names)))
