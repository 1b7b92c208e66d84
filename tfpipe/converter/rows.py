"""Between the two kinds of task: settle classes, carve splits, and give each row its place."""

import itertools
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa

from tfpipe.converter import partition
from tfpipe.converter.chunk_encoding import Summary, read_keys
from tfpipe.converter.grouping import Groups, find_groups
from tfpipe.converter.labelling import Choices, Labelling
from tfpipe.converter.partition import Strata
from tfpipe.features.classes import Categorical
from tfpipe.features.numeric import Number
from tfpipe.plumbing import hashing, ragged, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards import index
from tfpipe.shards.manifest import Split
from tfpipe.spec.schema import Partition, Spec

_GIVEN_FOLDS = "given:fold"


@dataclass(frozen=True)
class Labels:
    """A label feature's values for some rows."""

    feature: Categorical
    members: list[list[int]]
    """The class numbers of each distinct choice."""
    codes: np.ndarray
    """Each row's choice."""

    def class_counts(self) -> np.ndarray:
        rows = np.repeat(np.bincount(self.codes, minlength=len(self.members)), self._sizes())
        classes = np.array([number for numbers in self.members for number in numbers], np.int64)
        return np.bincount(classes, rows, len(self.feature.names)).astype(np.int64)

    def strata(self) -> np.ndarray:
        return np.array(self.feature.strata(self.members, self.class_counts()))[self.codes]

    def _sizes(self) -> list[int]:
        return list(map(len, self.members))


@dataclass(frozen=True)
class Rows:
    """A split's rows, in source order. A row's position is its `row_id`."""

    features: list[str]
    keys: dict[str, np.ndarray]
    labels: dict[str, Labels]
    bins: dict[str, Number] = field(default_factory=dict)
    """The numbers that have them."""

    def __len__(self) -> int:
        return len(self.keys["order"])

    def take(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            keys={name: values[rows] for name, values in self.keys.items()},
            labels={
                name: replace(each, codes=each.codes[rows]) for name, each in self.labels.items()
            },
        )

    def folds(self) -> np.ndarray:
        return self.keys.get("fold", np.zeros(len(self), np.int8))

    @cached_property
    def strata(self) -> dict[str, Strata]:
        """For each feature that can be balanced on."""
        found = {name: (each.feature, each.strata()) for name, each in self.labels.items()}
        binned = {n: (each, each.strata(self.keys[f"binned:{n}"])) for n, each in self.bins.items()}
        return {
            name: Strata(of_row, hashing.fingerprints([n.encode() for n in feature.stratum_names]))
            for name, (feature, of_row) in (found | binned).items()
        }

    @cached_property
    def cells(self) -> np.ndarray:
        strata = [each.of_row for each in self.strata.values()]
        return partition.combine([*strata, self.folds()], len(self)).astype(np.int32)

    def row_keys(self, spec: Spec, *roles: str) -> dict[str, np.ndarray]:
        names = (name for name in self.features if spec.features[name].role in roles)
        return {name: self.keys[f"key:{name}"] for name in names}

    def strata_and_groups(self, spec: Spec, part: Partition) -> tuple[list[Strata], Groups]:
        strata = self.strata
        contents, numbers, names = (
            list(self.row_keys(spec, role).values()) for role in ("content", "numbers", "name")
        )
        groups = find_groups(
            self.keys.get(f"group:{spec.group_column(part)}"),
            contents,
            numbers,
            [*names, *(each.keys[each.of_row] for each in strata.values())],
            part.split_copies,
        )
        return [strata[name] for name in part.stratify], groups

    def describe(self, **stored: Any) -> Split:
        """`stored` are the fields that only the files can tell."""
        cells = self.cells
        example_of_cell = np.zeros(cells.max() + 1, np.int64)
        example_of_cell[cells] = np.arange(len(self))
        histogram = np.bincount(self.keys["length"])
        tallies: dict[str, dict[str, int]] = {}
        for key in (key for key in self.keys if key.startswith("tally:")):
            _, tally, feature = key.split(":", 2)
            tallies.setdefault(feature, {})[tally] = int(self.keys[key].sum())
        return Split(
            rows=len(self),
            features=self.features,
            class_counts={name: each.class_counts().tolist() for name, each in self.labels.items()},
            cell_counts=np.bincount(cells).tolist(),
            cell_strata={
                name: each.of_row[example_of_cell].tolist() for name, each in self.strata.items()
            },
            cell_folds=self.folds()[example_of_cell].tolist(),
            lengths=np.flatnonzero(histogram).tolist(),
            length_counts=histogram[histogram > 0].tolist(),
            tallies=tallies,
            **stored,
        )


def read_splits(spec: Spec, work: str, chunks: list[Summary]) -> tuple[dict[str, Rows], Choices]:
    read = {split: _read_split(work, split, chunks) for split in spec.splits}
    return {split: read[split][0] for split in read}, {split: read[split][1] for split in read}


def lay_out(
    labelling: Labelling, read: dict[str, Rows], choices: Choices
) -> tuple[Spec, dict[str, Rows]]:
    """The spec with its folds counted, and the rows of every split, holdouts included."""
    spec, splits = labelling.spec, {}
    trained = next(rows for split, rows in read.items() if spec.is_training(split))
    bins = {
        name: each.with_edges(trained.keys.get(f"binned:{name}", np.zeros(0)))
        for name, each in spec.features.items()
        if isinstance(each, Number) and each.is_binned
    }
    spec = replace(spec, features=spec.features | bins)
    for split, rows in read.items():
        features = [name for name in rows.features if name not in labelling.unlabelled[split]]
        own = choices[split]
        labels = {name: _labels(spec, name, own[name], rows) for name in features if name in own}
        splits[split] = replace(
            rows, features=features, labels=labels, bins={n: bins[n] for n in features if n in bins}
        )
    if "train" in splits:
        spec, parts = _divide(spec, splits["train"], choices["train"].get(_GIVEN_FOLDS, []))
        splits = {
            n: r for s in splits for n, r in (parts if s == "train" else {s: splits[s]}).items()
        }
    return spec, splits


def _read_split(work: str, split: str, chunks: list[Summary]) -> tuple[Rows, dict[str, list[str]]]:
    chunks = [chunk for chunk in chunks if chunk.split == split and chunk.rows]
    sizes = [chunk.rows for chunk in chunks]
    if not 0 < sum(sizes) <= index.MAX_ROWS:
        raise UserError(
            f"Split {split!r} has {sum(sizes):,} usable rows; it needs 1 to {index.MAX_ROWS:,}."
        )
    table = pa.concat_tables(
        storage.at_once(lambda chunk: read_keys(work, chunk.number), chunks, work)
    )
    keys = {"chunk": np.repeat(np.array([chunk.number for chunk in chunks], np.int32), sizes)}
    choices = {}
    for name in table.column_names:
        column = table[name].combine_chunks()
        if not pa.types.is_dictionary(column.type):
            keys[name] = column.to_numpy(zero_copy_only=False)
            continue
        # Coded again, by first use: that drops the values of skipped rows.
        used = column.indices.dictionary_encode()
        keys[name] = used.indices.to_numpy()
        choices[name.removeprefix("choice:")] = column.dictionary.take(used.dictionary).to_pylist()
    return Rows(chunks[0].features, keys, {}), choices


def _labels(spec: Spec, name: str, choices: list[str], rows: Rows) -> Labels:
    feature = spec.features[name]
    assert isinstance(feature, Categorical)
    values = [feature.members(choice) for choice in choices]
    numbers = feature.number_of([value for each in values for value in each])
    bounds = ragged.offsets_of(np.array(list(map(len, values)))).tolist()
    members = [sorted(set(numbers[start:end])) for start, end in itertools.pairwise(bounds)]
    return Labels(feature, members, rows.keys.pop(f"choice:{name}"))


def _divide(spec: Spec, train: Rows, fold_cells: list[str]) -> tuple[Spec, dict[str, Rows]]:
    parts = {"train": train}
    if spec.holdout:
        strata, groups = train.strata_and_groups(spec, spec.holdout)
        carved = partition.hold_out(spec.holdout, strata, groups, train.keys["only_trains"])
        parts = {name: train.take(numbers) for name, numbers in carved.items()}
    if not (folds := spec.folds):
        return spec, parts
    train = parts["train"]
    strata, groups = train.strata_and_groups(spec, folds)
    if folds.column:
        folds, numbers = partition.given_folds(folds, fold_cells)
        assigned = numbers[train.keys[_GIVEN_FOLDS]]
    else:
        only_trains = train.keys["only_trains"]
        assigned = partition.assign_folds(folds, strata, groups, only_trains, bool(spec.holdout))
    train.keys["fold"] = partition.marks(folds, assigned, groups)
    return replace(spec, folds=folds), parts


def is_well_mixed(rows: Rows) -> bool:
    """Whether each label's classes are spread through the source as by a shuffle, or better."""
    for strata in (each.of_row for each in rows.strata.values()):
        shares = np.bincount(strata) / len(rows)
        chance = float(np.sum(shares**2))
        alike = np.count_nonzero(strata[1:] == strata[:-1])
        if alike - len(rows) * chance > 2 + 4 * np.sqrt(len(rows) * chance * (1 - chance)):
            return False
        # Neighbours miss a rare class that sits in one place, and slow drifts.
        expected = np.outer(np.bincount(tenth := np.arange(len(rows)) * 10 // len(rows)), shares)
        found = np.zeros_like(expected)
        np.add.at(found, (tenth, strata), 1)
        if np.any(np.abs(found - expected) > 2 + 5 * np.sqrt(expected)):
            return False
    return True
