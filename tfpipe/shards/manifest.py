"""`manifest.json`: what a folder of shards holds. It is written last."""

import dataclasses
import hashlib
import json
import os
from dataclasses import dataclass
from typing import Self

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, suggest
from tfpipe.shards.index import Pages
from tfpipe.spec.parsing import init_advice, is_table, parse_spec
from tfpipe.spec.schema import Spec

FORMAT_VERSION = 2
MANIFEST = "manifest.json"
SKIPPED = "skipped.jsonl"


@dataclass(frozen=True, kw_only=True)
class File:
    path: str
    """Relative to the folder, except for files that were adopted in place."""
    bytes: int
    sha256: str
    records: int | None = None

    @property
    def is_adopted(self) -> bool:
        return storage.is_remote(self.path) or os.path.isabs(self.path)


@dataclass(frozen=True, kw_only=True)
class Split:
    rows: int
    record_bytes: int
    """Before any compression."""
    features: list[str]
    shards: list[File]
    class_counts: dict[str, list[int]]
    cell_counts: list[int]
    """Rows in each cell: each combination of strata and fold that occurs."""
    cell_strata: dict[str, list[int]]
    """For each label feature, every cell's class. For a multilabel, its rarest label."""
    cell_folds: list[int]
    lengths: list[int]
    length_counts: list[int]
    tallies: dict[str, dict[str, int]]
    """By feature: how many rows were truncated, and the like."""
    stamp: str = ""
    """In hex. Every page of the split's indexes ends with it. Format 1 has none."""
    unlabelled: list[str] = dataclasses.field(default_factory=list)
    """The labels for which its source held only a placeholder."""
    rare_files: list[File] = dataclasses.field(default_factory=list)
    """A second copy of the rows of `rare_cells`. The index numbers them on from the shards."""
    rare_cells: list[int] = dataclasses.field(default_factory=list)

    @property
    def record_files(self) -> list[File]:
        return [*self.shards, *self.rare_files]

    def rows_in(self, size: int) -> int:
        """How many rows of the mean size hold that many bytes. At least one."""
        return 1 + size * self.rows // self.record_bytes

    @property
    def pages(self) -> Pages:
        return Pages(bytes.fromhex(self.stamp))


@dataclass(frozen=True, kw_only=True)
class Manifest:
    spec: Spec
    splits: dict[str, Split]
    compression: str | None
    adopted: bool
    skipped_rows: int
    files: list[File]
    """Those without records: indexes, row keys, tokenizers, and the lists of rows left out."""

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise UserError(f"The shards have no split {name!r}. {suggest(name, self.splits)}")
        return self.splits[name]

    def all_files(self) -> list[File]:
        return [*(file for each in self.splits.values() for file in each.record_files), *self.files]

    def file(self, path: str) -> File | None:
        return next((file for file in self.files if file.path == path), None)

    def digest(self) -> str:
        """Of the data's content, wherever it lies."""
        return hashlib.sha256(
            "".join(file.sha256 for file in self.all_files()).encode()
        ).hexdigest()

    def to_json(self) -> bytes:
        rest = vars(self) | {
            "spec": self.spec.to_dict(),
            "splits": {name: dataclasses.asdict(split) for name, split in self.splits.items()},
            "files": [dataclasses.asdict(file) for file in self.files],
        }
        return storage.to_json({"format": "tfpipe-shards", "format_version": FORMAT_VERSION} | rest)

    @classmethod
    def read(cls, folder: str) -> Self:
        return cls.parse(cls.read_bytes(folder), storage.join(folder, MANIFEST))

    @staticmethod
    def read_bytes(folder: str) -> bytes:
        try:
            return storage.read(storage.join(folder, MANIFEST))
        except (FileNotFoundError, NotADirectoryError):
            if is_table(folder) or os.path.isfile(folder):
                raise UserError(f"{folder} is a file, not shards. {init_advice(folder)}") from None
            if storage.exists(storage.join(folder, f"shards/{MANIFEST}")):
                raise UserError(f"{folder} is not shards. Did you mean {folder}/shards?") from None
            raise UserError(
                f"{folder} has no {MANIFEST}: it holds no shards, or their conversion did not "
                "finish. Run `tfpipe shard` (again), or `tfpipe adopt` for another tool's files. "
                "For a folder of pictures or texts, `tfpipe init` writes a spec."
            ) from None

    @classmethod
    def parse(cls, content: bytes, path: str) -> Self:
        stored, _ = read_versioned(content, path, "tfpipe-shards", FORMAT_VERSION)
        try:
            stored["spec"] = parse_spec(stored["spec"], path)
            stored["files"] = [File(**file) for file in stored["files"]]
            for split in stored["splits"].values():
                for key in ("shards", "rare_files"):
                    split[key] = [File(**file) for file in split.get(key, [])]
            stored["splits"] = {name: Split(**each) for name, each in stored["splits"].items()}
            return cls(**stored)
        except (KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Convert the data again.") from None


def used_ids_file(spec: Spec, feature: str) -> str:
    """A bitmap of the token ids that occur. Numbered, since a feature's name may be any text."""
    return f"used-ids-{list(spec.features).index(feature)}.bits"


def keys_file(spec: Spec, split: str, feature: str) -> str:
    """The feature's row keys, as little-endian uint64 by `row_id`."""
    return f"{split}.keys-{list(spec.features).index(feature)}"


def gaps_file(split: str) -> str:
    """The source's rows that are not in the split: for each, `before` and `strings`."""
    return f"{split}.gaps.jsonl"


def read_versioned(content: bytes, path: str, kind: str, newest: int) -> tuple[dict, int]:
    try:
        stored = json.loads(content)
        is_ours, version = stored.pop("format") == kind, int(stored.pop("format_version"))
    except (ValueError, KeyError, TypeError, AttributeError):
        is_ours = False
    if not is_ours:
        raise UserError(f"{path} is damaged, or was not written by tfpipe.")
    if version > newest:
        raise UserError(
            f"{path} has format version {version}; this tfpipe reads up to {newest}. Upgrade it."
        )
    return stored, version
