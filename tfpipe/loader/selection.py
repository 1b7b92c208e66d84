"""A split, or part of one, and the features to read from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from tfpipe.features.base import Feature
from tfpipe.loader.balance import Balance, Mix, make_mix
from tfpipe.loader.opening import Shards
from tfpipe.loader.reading import Index
from tfpipe.plumbing import hashing
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.shards import index
from tfpipe.shards.manifest import MANIFEST, Manifest, Split
from tfpipe.spec.schema import RESERVED_NAMES


@dataclass(frozen=True)
class Selection:
    shards: Shards
    name: str
    cells: np.ndarray
    """Which of the split's cells belong to it."""

    @classmethod
    def of(cls, shards: Shards, split: str, fold: int | None = None) -> Self:
        """With a fold, `validation` is that fold of the training split and `train` the others."""
        name = split if fold is None else "train"
        folds = np.array(shards.manifest.split(name).cell_folds)
        cells = np.ones(len(folds), bool)
        if fold is not None:
            if not (given := shards.manifest.spec.folds):
                raise UserError("These shards have no folds. Add `folds` to the spec and convert.")
            check_choice("fold", str(fold), list(map(str, range(given.count))))
            check_choice("split for a fold", split, ("train", "validation"))
            cells = folds == fold if split == "validation" else given.in_training(folds, fold)
        shards.check_sizes(shards.manifest.splits[name].record_files)
        return cls(shards, name, cells)

    @property
    def manifest(self) -> Manifest:
        return self.shards.manifest

    @property
    def split(self) -> Split:
        return self.manifest.splits[self.name]

    @property
    def rows(self) -> int:
        return int(np.array(self.split.cell_counts)[self.cells].sum())

    def mix(self, balance: Balance | None = None) -> Mix:
        return make_mix(self.manifest.spec, self.split, self.cells, balance)

    def index(self, by_cell: bool) -> Index:
        return Index(
            path=self.shards.path(index.file_name(self.name, by_cell)),
            pages=self.split.pages,
            record_paths=[self.shards.path(file.path) for file in self.split.record_files],
            gzip=bool(self.manifest.compression),
            manifest_path=self.shards.path(MANIFEST),
            manifest_fingerprint=hashing.fingerprints([self.shards.manifest_bytes]).tobytes(),
        )

    def index_columns(self, *names: str) -> list[np.ndarray]:
        """Of the whole split, by `row_id`."""
        content = self.shards.read(index.file_name(self.name, by_cell=False))
        row_ids, *columns = (
            self.split.pages.read_column(content, name, self.split.rows)
            for name in ("row_id", *names)
        )
        places = np.empty_like(row_ids)
        places[row_ids] = np.arange(len(row_ids))
        return [values[places] for values in columns]

    def marks_rows(self) -> np.ndarray:
        """By `row_id`: whether the split's row belongs to it."""
        return self.cells[self.index_columns("cell")[0]]

    def outputs(self, wanted: str | Sequence[str] | None) -> dict[str, Feature]:
        """Batch key -> the feature that gives it. By default, all that may go to a TPU."""
        features = [self.manifest.spec.features[name] for name in self.split.features]
        known = {key: feature for feature in features for key in feature.outputs()}
        if wanted is None:
            return {key: each for each in features for key in each.default_outputs()}
        names = [wanted] if isinstance(wanted, str) else wanted
        for name in names:
            check_choice(f"feature of split {self.name!r}:", name, [*known, *RESERVED_NAMES])
        return {name: known[name] for name in names if name in known}
