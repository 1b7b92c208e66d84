"""What a spec holds."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tfpipe.features.base import Feature
from tfpipe.plumbing import limits
from tfpipe.plumbing.errors import UserError, check_range

RESERVED_NAMES = ("row_id", "sample_weight")

_MOST_SKIPPED_LINES = 1000


@dataclass(frozen=True, kw_only=True)
class Source:
    files: tuple[str, ...] = ()
    folder: tuple[str, ...] = ()
    frame: Any = None
    """A pandas DataFrame, from Python."""
    format: str | None = None
    header: tuple[str, ...] | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    escaped: bool | None = None
    skip_lines: int | None = None
    sheet: str | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    rename: dict[str, str] = field(default_factory=dict)
    constants: dict[str, str] = field(default_factory=dict)
    derive: dict[str, str] = field(default_factory=dict)
    keep_empty_rows: bool | None = None
    train_only: bool | None = None

    def __post_init__(self) -> None:
        if bool(self.files) + bool(self.folder) + (self.frame is not None) != 1:
            raise UserError("give either `files` or `folder`.")
        check_range(0, _MOST_SKIPPED_LINES, skip_lines=self.skip_lines)
        if self.delimiter is not None and len(self.delimiter.encode()) != 1:
            raise UserError('`delimiter` is one ASCII character; write a tab as "\\t".')
        try:
            b"\0\0\0\0".decode(self.encoding)
        except LookupError:
            raise UserError(f"unknown `encoding` {self.encoding!r}. Try cp1252.") from None

    def to_dict(self) -> dict[str, Any]:
        given = {key: value for key, value in vars(self).items() if key != "frame"}
        if self.frame is not None:
            given["files"] = ("<DataFrame>",)
        return {key: value for key, value in given.items() if value or value == 0}


@dataclass(frozen=True, kw_only=True)
class Partition:
    stratify: tuple[str, ...] = ()
    group_by: str | None = None
    split_copies: bool = False
    seed: int = 0

    def __post_init__(self) -> None:
        check_range(-limits.SEED, limits.SEED, seed=self.seed)


@dataclass(frozen=True, kw_only=True)
class Holdout(Partition):
    shares: dict[str, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.shares and min(self.shares.values()) > 0 and sum(self.shares.values()) < 1):
            raise UserError("give shares above 0 that sum to less than 1, as in `validation: 0.1`.")


@dataclass(frozen=True, kw_only=True)
class Folds(Partition):
    count: int = 0
    column: str | None = None
    """Holds each row's fold. The converter then sets `count` and `names`."""
    names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.column is None and not self.count:
            raise UserError("give a `count`, or the `column` that holds each row's fold.")
        if self.column is not None and self.stratify:
            raise UserError("a `column` gives the folds as they are. Remove `stratify`.")
        check_range(2, limits.FOLDS, count=self.count or None)

    def in_training(self, marks: np.ndarray, fold: int) -> np.ndarray:
        """Which rows train while `fold` is left out.

        A row's mark is its fold. One that only trains has `count + k` if it shares a group or
        content with rows of fold k, so that it is left out with them, and else `2 * count`.
        """
        return (marks != fold) & (marks != self.count + fold)


@dataclass(frozen=True, kw_only=True)
class Spec:
    splits: dict[str, tuple[Source, ...]]
    features: dict[str, Feature]
    holdout: Holdout | None = None
    folds: Folds | None = None
    seed: int = 0
    """Of the order in which rows are stored."""

    @property
    def partitions(self) -> list[Partition]:
        return [part for part in (self.holdout, self.folds) if part]

    def is_training(self, split: str) -> bool:
        return split == "train" or "train" not in self.splits

    def group_column(self, part: Partition) -> str | None:
        """A `group_by` that only the holdout or only the folds give holds for both."""
        return next((each.group_by for each in (part, *self.partitions) if each.group_by), None)

    def to_dict(self) -> dict[str, Any]:
        """What `parse_spec` reads back."""
        described: dict[str, Any] = {
            "splits": {name: [s.to_dict() for s in each] for name, each in self.splits.items()},
            "features": {name: feature.to_dict() for name, feature in self.features.items()},
            "seed": self.seed,
        }
        if self.holdout:
            holdout = dataclasses.asdict(self.holdout)
            described["holdout"] = holdout.pop("shares") | holdout
        if self.folds:
            described["folds"] = dataclasses.asdict(self.folds)
        return described
