"""A spec file or mapping -> a checked `Spec`."""

import dataclasses
import os
import posixpath
import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tfpipe.features import parse_feature
from tfpipe.features.classes import Categorical
from tfpipe.features.numeric import Number
from tfpipe.plumbing import limits, options, storage
from tfpipe.plumbing.errors import UserError, check_range, suggest
from tfpipe.spec.schema import RESERVED_NAMES, Folds, Holdout, Partition, Source, Spec

_TABLE_NAME = re.compile(
    r"(?i)\.(csv|tsv|tab|txt|jsonl|ndjson|parquet|pq|arrow|feather|xls.?|ods|gz|bz2|zst|zip)$"
)
_SPLIT_NAME = re.compile(r"\w[\w.-]*")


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
    labels = [
        name for name, each in spec.features.items() if isinstance(each, Categorical | Number)
    ]
    for name in (name for part in spec.partitions for name in part.stratify):
        if name not in labels:
            return f"`stratify` takes labels and numbers, not {name!r}. {suggest(name, labels)}"
    return None
