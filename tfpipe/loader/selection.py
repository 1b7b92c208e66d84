"""A split, or part of one, and the features to read from it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import numpy as np
import tensorflow as tf

from tfpipe import storage
from tfpipe.errors import UserError, check_choice
from tfpipe.features.base import Feature
from tfpipe.loader.balance import Balance, Mix, make_mix
from tfpipe.loader.reading import read_file
from tfpipe.shards import index
from tfpipe.shards.manifest import File, Manifest, Split
from tfpipe.shards.verification import size_problem
from tfpipe.spec import RESERVED_NAMES


@dataclass(frozen=True)
class Selection:
    folder: str
    manifest: Manifest
    name: str
    cells: np.ndarray
    """Which of the split's cells belong to it."""

    @classmethod
    def open(cls, shards: storage.PathLike, split: str, fold: int | None = None) -> Self:
        """With a fold, `validation` is that fold of the training split and `train` the others."""
        folder = storage.absolute(shards)
        manifest = Manifest.read(folder, read_file)
        name = split if fold is None else "train"
        folds = np.array(manifest.split(name).cell_folds)
        cells = np.ones(len(folds), bool)
        if fold is not None:
            if not manifest.spec.folds:
                raise UserError("These shards have no folds. Add `folds` to the spec and convert.")
            check_choice("fold", str(fold), list(map(str, range(manifest.spec.folds.count))))
            check_choice("split for a fold", split, ("train", "validation"))
            cells = (folds == fold) == (split == "validation")
        selection = cls(folder, manifest, name, cells)
        selection._check_files()
        return selection

    @property
    def split(self) -> Split:
        return self.manifest.splits[self.name]

    @property
    def rows(self) -> int:
        return int(np.array(self.split.cell_counts)[self.cells].sum())

    def mix(self, balance: Balance | None = None) -> Mix:
        return make_mix(self.manifest.spec, self.split, self.cells, balance)

    def index_path(self, by_cell: bool) -> str:
        return storage.join(self.folder, index.file_name(self.name, by_cell))

    def shard_paths(self) -> list[str]:
        return [storage.join(self.folder, file.path) for file in self.split.shards]

    def outputs(self, wanted: str | Sequence[str] | None) -> dict[str, Feature]:
        """Batch key -> the feature that gives it. By default, all that may go to a TPU."""
        features = [self.manifest.spec.features[name] for name in self.split.features]
        known = {key: feature for feature in features for key in feature.outputs()}
        if wanted is None:
            return {
                key: feature
                for key, feature in known.items()
                if feature.kind != "string" and (key == feature.name or feature.kind != "label")
            }
        names = [wanted] if isinstance(wanted, str) else wanted
        for name in names:
            check_choice(f"feature of split {self.name!r}:", name, [*known, *RESERVED_NAMES])
        return {name: known[name] for name in names if name in known}

    def check_decodable(self, feature: str) -> None:
        if self.split.tallies.get(feature, {}).get("webp") and not hasattr(tf.io, "decode_webp"):
            raise UserError(
                f"Feature {feature!r} holds WebP images, which TensorFlow {tf.__version__} cannot "
                "decode. Convert with `store: resized`, or use TensorFlow 2.20 or newer."
            )

    def _check_files(self) -> None:
        """A missing or cut file would otherwise show only when the stream reaches it."""

        def problem(file: File) -> str | None:
            path = storage.join(self.folder, file.path)
            try:
                return size_problem(path, tf.io.gfile.stat(path).length, file)
            except tf.errors.NotFoundError:
                return size_problem(path, None, file)

        with ThreadPoolExecutor(32) as pool:
            if found := next(filter(None, pool.map(problem, self.split.shards)), None):
                raise UserError(f"{found} Restore it, or convert the data again.")
