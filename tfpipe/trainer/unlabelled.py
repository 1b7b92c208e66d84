"""What `predict` is given -> shards. A table goes through the converter, as training data did."""

import fnmatch
import hashlib
import os
import posixpath
from dataclasses import replace
from typing import Any

from tfpipe import storage
from tfpipe.converter.building import Settings
from tfpipe.converter.conversion import convert
from tfpipe.converter.sources import available_columns
from tfpipe.errors import UserError, check_choice
from tfpipe.features.base import Feature
from tfpipe.features.picture import Picture
from tfpipe.features.string import String
from tfpipe.features.text import Text
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.shards.manifest import MANIFEST
from tfpipe.spec import Source, Spec
from tfpipe.trainer import files
from tfpipe.trainer.run import Run

_SPLIT = "input"
_DEFAULT_SPLITS = ("test", "validation", "train")


class Unlabelled:
    def __init__(
        self, data: Any, split: str | None, data_dir: storage.PathLike | None, extras: list[str]
    ) -> None:
        """`extras` are columns to pass through, besides the spec's string features."""
        is_path = isinstance(data, str | os.PathLike)
        self.path = storage.absolute(data) if is_path else ""
        is_shards = is_path and files.gfile.exists(storage.join(self.path, MANIFEST))
        self.shards = Shards.open(self.path) if is_shards else None
        self._frame = None if is_path else data
        self._split, self._extras = split, extras
        self._base = storage.absolute(data_dir or posixpath.dirname(self.path))

    def shards_path(self, scratch: str) -> str:
        return self.path if self.shards else scratch

    def select(self, run: Run, scratch: str) -> Selection:
        if self.shards:
            splits = self.shards.manifest.splits
            likely = (name for name in (*_DEFAULT_SPLITS, *splits) if name in splits)
            return Selection.of(self.shards, self._split or next(likely))
        spec = self._spec(run)
        # Runs that encode alike, such as the folds of one model, share one conversion.
        encodings = [
            replace(each, tokenizer="") if isinstance(each, Text) else each
            for each in spec.features.values()
        ]
        folder = storage.join(
            scratch,
            hashlib.sha256(
                repr([encodings, spec.splits[_SPLIT][0].to_dict()]).encode()
            ).hexdigest(),
        )
        if not storage.exists(folder):
            convert(spec, self._base, folder, Settings())
        return Selection.of(Shards.open(folder), _SPLIT)

    def has_inputs_of(self, run: Run) -> bool:
        """Whether this is a table with all the columns that the run reads."""
        wanted = list({column for each in run.inputs for column in each.columns})
        try:
            return len(available_columns(self._source(run), self._base, wanted)) == len(wanted)
        except UserError:
            return False

    def _spec(self, run: Run) -> Spec:
        source, inputs = self._source(run), list(run.inputs)
        strings = [each for each in run.spec.features.values() if isinstance(each, String)]
        taken = {each.name for each in (*strings, *inputs)}
        strings += [String(name=n, columns=(n,)) for n in self._extras if n not in taken]
        if source.folder:
            if len(inputs) != 1 or not isinstance(inputs[0], Picture):
                raise UserError(
                    f"{self.path} has no {MANIFEST}, and the run does not read pictures."
                )
            inputs = [replace(inputs[0], columns=("path",))]
        wanted = [column for each in (*inputs, *strings) for column in each.columns]
        present = available_columns(source, self._base, wanted)
        strings = [each for each in strings if each.columns[0] in present]
        if source.folder and not strings and inputs[0].name != "path":
            strings = [String(name="path", columns=("path",))]
        features = {each.name: _as_trained(each, run) for each in (*strings, *inputs)}
        return Spec(splits={_SPLIT: (source,)}, features=features)

    def _source(self, run: Run) -> Source:
        """With the options of the split that is named, or of the one that listed this file."""
        name = self.path.removeprefix(f"{self._base}/")
        if self.path and storage.is_folder(self.path):
            return Source(folder=(name,))
        sources = [source for each in run.spec.splits.values() for source in each]
        if self._split:
            check_choice("split of the run's spec:", self._split, run.spec.splits)
            sources = list(run.spec.splits[self._split])
        listed = [
            source
            for source in sources
            for pattern in source.files
            if fnmatch.fnmatch(posixpath.basename(name), posixpath.basename(pattern))
        ]
        like = next(iter(listed or (sources if self._split else [])), Source(files=(name,)))
        like = replace(like, keep_empty_rows=True)
        if self._frame is not None:
            return replace(like, files=(), folder=(), frame=self._frame)
        return replace(like, files=(name,), folder=())


def _as_trained(feature: Feature, run: Run) -> Feature:
    if isinstance(feature, Text) and feature.stored_in:
        return replace(feature, tokenizer=run.path(feature.stored_in))
    return feature
