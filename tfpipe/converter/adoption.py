"""`tfpipe adopt`: index TFRecords that another tool wrote, or rewrite them if need be."""

import math
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.converter import workspace
from tfpipe.converter.conversion import convert
from tfpipe.converter.inputs import inputs_of
from tfpipe.converter.readers import tfrecord
from tfpipe.converter.settings import Settings
from tfpipe.features.cells import flags
from tfpipe.plumbing import options, ragged, storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import Manifest
from tfpipe.spec.parsing import SpecLike, parse_spec, read_description
from tfpipe.spec.schema import RESERVED_NAMES, Source

_PICTURE_START = r"(?s)^(\xff\xd8\xff|\x89PNG|RIFF....WEBP)"
_LABEL_WORDS = ("label", "class", "target", "category")
# Each combination of inferred labels is a cell of the index, and cells should stay few.
_MAX_INFERRED_CELLS = 4096


@checked
def adopt(
    files: storage.PathLike | Iterable[storage.PathLike],
    output: storage.PathLike,
    *,
    split: str = "train",
    spec: SpecLike | None = None,
    on_error: str = "fail",
    workers: int | None = None,
) -> Manifest:
    """Makes `files` (paths or globs) the split `split` of `output`, beside splits adopted earlier.

    `spec` gives the features; without one they are inferred. The files are never changed.
    """
    folder = storage.absolute(output)
    patterns = [files] if isinstance(files, str | os.PathLike) else list(files)
    workspace.check_is_loadable(folder)
    current = workspace.current_manifest(folder)
    description: dict[str, Any] = {"splits": {}}
    if current and current.adopted:
        description["splits"] = current.spec.to_dict()["splits"]
    source = {"files": [storage.absolute(each) for each in patterns], "format": "tfrecord"}
    description["splits"][split] = [source]

    where, base = "The inferred spec", ""
    if spec is not None:
        given, where, base = read_description(spec)
        description = options.normal_keys(given, where) | description
    else:
        description["features"] = _infer_features(description["splits"])
    settings = Settings(on_error=on_error, workers=workers, adopting=True)
    return convert(parse_spec(description, where), storage.absolute(base), folder, settings)


@dataclass
class _Seen:
    """What the records so far hold for one feature."""

    splits: set[str] = field(default_factory=set)
    kinds: set[pa.DataType] = field(default_factory=set)
    lengths: set[int] = field(default_factory=set)
    """Of the lists that are not empty."""
    filled_by_split: dict[str, int] = field(default_factory=dict)
    integers_by_split: dict[str, set[int]] = field(default_factory=dict)
    all_pictures: bool = True
    all_text: bool = True

    @property
    def integers(self) -> set[int]:
        """A split other than `train` that holds only -1 holds a placeholder."""
        real = (
            own for split, own in self.integers_by_split.items() if split == "train" or own != {-1}
        )
        return set().union(*real) or {-1}

    def add(self, split: str, cells: pa.Array) -> None:
        lengths, values = ragged.lengths_of(cells), cells.flatten()
        self.splits.add(split)
        if not len(values):
            return
        self.kinds.add(values.type)
        self.lengths.update(np.unique(lengths[lengths > 0]).tolist())
        self.filled_by_split[split] = self.filled_by_split.get(split, 0) + int(
            np.count_nonzero(lengths)
        )
        if values.type == pa.int64():
            own = self.integers_by_split.setdefault(split, set())
            if len(own) <= _MAX_INFERRED_CELLS:
                own.update(values.unique().to_pylist())
            own.update(pc.min_max(values).as_py().values())
        elif values.type == pa.large_binary():
            self.all_pictures &= bool(flags(pc.match_substring_regex(values, _PICTURE_START)).all())
            try:
                values.cast(pa.large_string())
            except pa.ArrowInvalid:
                self.all_text = False


def _infer_features(splits: dict[str, list[dict]]) -> dict[str, dict]:
    seen: dict[str, _Seen] = {}
    rows = dict.fromkeys(splits, 0)
    for split, (source,) in splits.items():
        for each in inputs_of((Source(files=tuple(source["files"]), format="tfrecord"),), ""):
            try:
                for block in tfrecord.read(each.name, each.source, None):
                    rows[split] += len(block.numbers)
                    for name, cells in block.columns.items():
                        seen.setdefault(name, _Seen()).add(split, cells)
            except UserError as error:
                raise UserError(f"{each.name}: {error}") from None

    features, cells_so_far = {}, 1
    # Likely targets first, so that they become labels before the cells run out.
    for name in sorted(seen, key=lambda n: (not any(w in n.lower() for w in _LABEL_WORDS), n)):
        found = seen[name]
        filled = found.filled_by_split
        classes = len(found.integers)
        if (
            found.lengths == {1}
            and found.integers == set(range(max(classes, 2)))
            and all(filled.get(split) == rows[split] for split in found.splits)
            and ("train" in filled or "train" not in rows)
            and classes * cells_so_far <= _MAX_INFERRED_CELLS
            and 2 * classes <= sum(filled.values())
        ):
            feature: dict | None = {"kind": "label"}
            cells_so_far *= classes
        else:
            feature = _infer_kind(found, has_gaps=filled != rows)
        if feature is None or (found.splits != rows.keys() and feature["kind"] != "label"):
            print(f"Left out {name!r}, which fits no one kind in every split.", file=sys.stderr)
            continue
        features[f"source_{name}" if name in RESERVED_NAMES else name] = feature | {"column": name}
    if not features:
        raise UserError("The files hold no tf.train.Example features.")
    return dict(sorted(features.items()))


def _infer_kind(found: _Seen, has_gaps: bool) -> dict | None:
    if len(found.kinds) > 1:
        return None
    if found.kinds == {pa.large_binary()}:
        if found.lengths != {1}:
            return None
        if found.all_pictures and not has_gaps:
            return {"kind": "image"}
        return {"kind": "string", "dtype": "string" if found.all_text else "bytes"}
    is_whole = found.kinds == {pa.int64()}
    if len(found.lengths) > 1:
        fits = is_whole and max(map(abs, found.integers)) < 2**31
        return {"kind": "tokens"} if fits else None
    (length,) = found.lengths or {1}
    feature = {"kind": "number"} if length == 1 else {"kind": "array", "shape": [length]}
    missing = (-1 if is_whole else math.nan) if has_gaps else None
    return feature | {"dtype": "int64" if is_whole else "float32", "missing": missing}
