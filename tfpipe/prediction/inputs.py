"""What `predict` is given -> shards. A table goes through the converter, as training data did."""

import fnmatch
import functools
import hashlib
import os
import posixpath
import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from tfpipe.converter.conversion import convert
from tfpipe.converter.inputs import parts_in
from tfpipe.converter.settings import Settings
from tfpipe.converter.sources import first_block, reads_text_files
from tfpipe.features.base import Feature
from tfpipe.features.picture import PICTURE_TYPES
from tfpipe.features.string import String
from tfpipe.features.text import Text
from tfpipe.loader.opening import Shards
from tfpipe.loader.selection import Selection
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, check_choice, listing, suggest
from tfpipe.runs.run import Run
from tfpipe.shards.manifest import MANIFEST
from tfpipe.spec.schema import Source, Spec

_SPLIT = "input"
_DEFAULT_SPLITS = ("test", "validation", "train")


class Inputs:
    def __init__(
        self, data: Any, split: str | None, data_dir: storage.PathLike | None, extras: list[str]
    ) -> None:
        """`extras` are columns to pass through, besides the spec's string features."""
        is_path = isinstance(data, str | os.PathLike)
        self.path = storage.absolute(data) if is_path else ""
        is_shards = is_path and storage.exists(storage.join(self.path, MANIFEST))
        self.shards = Shards.open(self.path) if is_shards else None
        self._frame = None if is_path else data
        self._split, self._extras = split, extras
        self.base = storage.absolute(data_dir or posixpath.dirname(self.path))

    def shards_path(self, scratch: str) -> str:
        return self.path if self.shards else scratch

    def select(self, run: Run, scratch: str, labels: Sequence[str] = ()) -> Selection:
        """`labels` are features that a table must give besides the run's inputs."""
        if self.shards:
            splits = self.shards.manifest.splits
            likely = (name for name in (*_DEFAULT_SPLITS, *splits) if name in splits)
            return Selection.of(self.shards, self._split or next(likely))
        spec = self.spec_for(run, labels)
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
            convert(spec, self.base, folder, Settings())
        return Selection.of(Shards.open(folder), _SPLIT)

    def select_for_all(
        self, runs: list[Run], scratch: str, labels: Sequence[str] = ()
    ) -> list[Selection]:
        selections = [
            self.select(run, scratch, [n for n in labels if n in run.spec.features]) for run in runs
        ]
        if len({each.split.rows for each in selections}) > 1:
            raise UserError("The runs' specs read this table differently. Convert it to shards.")
        return selections

    def has_inputs_of(self, run: Run) -> bool:
        """Whether this is a table with all the columns that the run reads."""
        wanted = run.columns
        try:
            return len(first_block(self._source(run), self.base, wanted).columns) == len(wanted)
        except UserError:
            return False

    def spec_for(self, run: Run, labels: Sequence[str] = ()) -> Spec:
        source = self._source(run)
        inputs = [*run.inputs, *(run.spec.features[name] for name in labels)]
        strings = [each for each in run.spec.features.values() if isinstance(each, String)]
        shown = {each.shown_as or each.name for each in strings}
        extras = [name for name in self._extras if name not in shown]
        truth = {f"{task.name}/true": task.feature.columns[0] for task in run.tasks}
        for task in run.tasks:
            if len(task.feature.columns) > 1:
                truth |= zip(task.truth_columns(), task.feature.columns, strict=True)
        if source.folder:
            if len(run.inputs) != 1 or not inputs[0].reads_files:
                raise UserError(
                    f"{self.path} is a folder without shards, and the run reads no files. "
                    f"Give a table with {listing(run.columns)}."
                )
            inputs = [
                replace(each, columns=("folder" if n else "path",)) for n, each in enumerate(inputs)
            ]
            extras += ["path"] * all(each.columns[0] not in ("path", "name") for each in strings)
        elif labels:  # A row without any value cannot be scored.
            source = replace(source, keep_empty_rows=None)
        strings += [
            String(name=f"source/{n}", columns=(truth.get(n, n),), shown_as=n)
            for n in dict.fromkeys(extras)
        ]
        wanted = [column for each in (*inputs, *strings) for column in each.columns]
        block = first_block(source, self.base, wanted, reads_text_files(inputs))
        present, files = block.columns, {each.columns[0] for each in inputs if each.reads_files}
        if not source.folder and (absent := [n for n in run.columns if n not in present]):
            raise UserError(
                f"{self.path or 'DataFrame'}: there is no column {absent[0]!r}, which the run "
                f"reads. {suggest(absent[0], block.available)} Rename it in the table, or read the "
                "table as a --split of the run's spec that has `rename` or `header`."
            )
        # Where training had the names of files, there may now be the files themselves.
        texts = (pa.string(), pa.large_string(), pa.string_view())
        contents = {
            n for n in files & {*present} if not block.is_text and present[n].type not in texts
        }
        strings = [each for each in strings if each.columns[0] in present.keys() - contents]
        further = run.recipe.target[1:]  # A table may lack those.
        inputs = [each for each in inputs if each.name not in further or each.columns[0] in present]
        features = {each.name: _as_trained(each, run) for each in (*strings, *inputs)}
        return Spec(splits={_SPLIT: (source,)}, features=features)

    def _paths_as_in_training(self, run: Run) -> dict[str, str]:
        """How ids become paths. For test.csv, `train_images/` is `test_images/` if there is one."""
        columns = {column for each in run.inputs if each.reads_files for column in each.columns}
        derive = {}
        for source in run.spec.splits.get("train", ()):
            for name in columns & source.derive.keys():
                folder, brace, rest = source.derive[name].partition("{")
                other = folder.replace("train", "test")
                is_test = re.search("test|submission", posixpath.basename(self.path).lower())
                is_there = is_test and storage.is_folder(storage.join(self.base, other))
                derive[name] = (other if is_there else folder) + brace + rest
        if derive:  # A table may hold the paths itself.
            own = Source(frame=self._frame) if not self.path else Source(files=(self.path,))
            present = first_block(own, self.base, list(derive)).columns
            derive = {name: text for name, text in derive.items() if name not in present}
        return derive

    def _source(self, run: Run) -> Source:
        """With the options of the split that is named, or of the one that listed this file."""
        name = self.path.removeprefix(f"{self.base}/")
        if self.path and storage.is_folder(self.path) and not parts_in(self.path):
            return Source(folder=(name,))
        if name.lower().endswith(PICTURE_TYPES):
            raise UserError(f"{self.path} is one picture. Give its folder, or use a Predictor.")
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
        like = next(iter(listed or (sources if self._split else [])), None)
        if not like:
            like = Source(files=(name,), derive=self._paths_as_in_training(run))
            for template in like.derive.values():
                _announce(storage.join(self.base, template))
        like = replace(like, keep_empty_rows=True, train_only=None)
        if self._frame is not None:
            return replace(like, files=(), folder=(), frame=self._frame)
        return replace(like, files=(name,), folder=())


@functools.cache
def _announce(template: str) -> None:
    print(f"Files are looked up as {template}.", file=sys.stderr)


def _as_trained(feature: Feature, run: Run) -> Feature:
    feature = replace(feature, keep=None)
    if isinstance(feature, Text) and feature.stored_in:
        return replace(feature, tokenizer=run.path(feature.stored_in))
    return feature
