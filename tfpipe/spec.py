"""A spec file or mapping -> frozen, validated dataclasses."""

import dataclasses
import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tfpipe import limits, options, storage
from tfpipe.errors import UserError, check_range, suggest
from tfpipe.features import parse_feature
from tfpipe.features.base import Feature
from tfpipe.features.classes import Categorical

RESERVED_NAMES = ("row_id", "sample_weight")

_MOST_SKIPPED_LINES = 1000
_TABLE_NAME = re.compile(
    r"(?i)\.(csv|tsv|tab|txt|jsonl|ndjson|parquet|pq|arrow|feather|xls.?|ods|gz|bz2|zst|zip)$"
)
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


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


@dataclass(frozen=True, kw_only=True)
class _Outline:
    splits: dict[str, Any]
    features: dict[str, Any]
    holdout: Any = None
    folds: Folds | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        check_range(-limits.SEED, limits.SEED, seed=self.seed)


SpecLike = storage.PathLike | Mapping[str, Any]


def read_description(spec: SpecLike) -> tuple[Mapping[str, Any], str, str]:
    """The unchecked mapping, its name for messages, and the folder that its paths start from."""
    if isinstance(spec, Mapping):
        return _with_base(spec, "The spec", "")
    path = storage.as_path(spec)
    if not (storage.is_folder(path) or is_table(path)):
        return _with_base(options.read_yaml(path), path, posixpath.dirname(path))
    raise UserError(f"{path} is data, not a spec. {init_advice(path)}")


def _with_base(description: Mapping[str, Any], where: str, folder: str) -> tuple[dict, str, str]:
    given = options.normal_keys(description, where)
    data = options.convert(str | None, given.pop("data_dir", None), f"{where}: `data_dir`")
    return given, where, storage.join(folder, storage.as_path(data)) if data else folder


def is_table(path: str) -> bool:
    return bool(_TABLE_NAME.search(path))


def init_advice(path: str) -> str:
    return (
        f"`tfpipe init {shlex.quote(path)} --target COLUMN -o spec.yaml` writes a spec for it, "
        "and `tfpipe train` takes it as it is."
    )


def parse_spec(description: Mapping[str, Any], where: str) -> Spec:
    outline = options.build(_Outline, description, where)
    spec = Spec(
        splits={
            name: _parse_sources(sources, f"{where}, split {name!r}")
            for name, sources in outline.splits.items()
        },
        features={
            name: parse_feature(name, feature, f"{where}, feature {name!r}")
            for name, feature in outline.features.items()
        },
        holdout=_parse_holdout(outline.holdout, f"{where}, holdout") if outline.holdout else None,
        folds=outline.folds,
        seed=outline.seed,
    )
    if problem := _find_problem(spec):
        raise UserError(f"{where}: {problem}")
    return spec


def _parse_sources(sources: Any, where: str) -> tuple[Source, ...]:
    parsed = []
    for source in sources if isinstance(sources, list | tuple) else [sources]:
        if isinstance(source, str | os.PathLike):
            source = {"files": source}
        elif hasattr(source, "iloc"):
            source = {"frame": source}
        parsed.append(options.build(Source, source, where))
    if not parsed or any("" in source.files for source in parsed):
        raise UserError(f"{where} names no file.")
    return tuple(parsed)


def _parse_holdout(description: Any, where: str) -> Holdout:
    if not isinstance(description, Mapping):
        description = {"validation": description}
    known = [option.name for option in dataclasses.fields(Partition)]
    given: dict[str, Any] = {"shares": {}}
    for key, value in description.items():
        is_share = re.fullmatch(r"[\d.,e%-]+", str(value)) and str(key).lower() not in known
        (given["shares"] if is_share else given)[key] = value
    return options.build(Holdout, given, where)


def _find_problem(spec: Spec) -> str | None:
    if not spec.splits or not spec.features:
        return "`splits` and `features` each need at least one entry."
    carved = list(spec.holdout.shares) if spec.holdout else []
    for name in [*spec.splits, *carved]:
        if not _SPLIT_NAME.fullmatch(name):
            return f"the split name {name!r} may hold only letters, digits, '_', '.' and '-'."
        if name in carved and name in spec.splits:
            return f"{name!r} is both a split and a holdout. Rename or remove one."
    for name, feature in spec.features.items():
        if name in RESERVED_NAMES or {*feature.outputs()} & {*spec.features} != {name}:
            return f"the feature name {name!r} is reserved. Rename it, and set `column: {name}`."
    if any(
        each.train_only for name in spec.splits if name != "train" for each in spec.splits[name]
    ):
        return "`train_only` is for sources of the split 'train'."
    if spec.partitions and "train" not in spec.splits:
        return "`holdout` and `folds` divide the split 'train', but there is none."
    labels = [name for name, each in spec.features.items() if isinstance(each, Categorical)]
    for name in (name for part in spec.partitions for name in part.stratify):
        if name not in labels:
            return f"`stratify` takes label features, not {name!r}. {suggest(name, labels)}"
    return None
