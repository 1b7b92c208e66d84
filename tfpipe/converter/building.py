"""A conversion's steps: encode chunks, lay out rows, write shards and indexes."""

import base64
import itertools
import json
import re
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tqdm import tqdm

from tfpipe import parallel, storage
from tfpipe.converter import writing
from tfpipe.converter.encoding import Summary, encode_chunk, keys_path
from tfpipe.converter.labelling import settle
from tfpipe.converter.layout import Rows, is_well_mixed, lay_out, read_splits
from tfpipe.converter.sources import Chunk, chunks_of
from tfpipe.converter.workspace import Workspace
from tfpipe.errors import UserError, brief, check_choice
from tfpipe.features import notation
from tfpipe.features.base import Places
from tfpipe.shards.manifest import SKIPPED, File, Manifest, gaps_file, keys_file, used_ids_file
from tfpipe.spec import Spec

DEFAULT_SHARD_SIZE = "128MB"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MAX_SHARDS = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    shard_size: float | str = DEFAULT_SHARD_SIZE
    compression: str | None = None
    on_error: str = "fail"
    workers: int | None = None
    engine: str = "local"
    adopting: bool = False
    refusal: str = ""
    """If given, shards that are not current are an error with this message."""

    def __post_init__(self) -> None:
        check_choice("compression", self.compression or "none", ("gzip", "none"))
        check_choice("on-error policy", self.on_error, ("fail", "skip"))
        found = re.fullmatch(
            r"(\d{1,15}(?:\.\d*)?)\s*([kmg]i?)?b?", str(self.shard_size).strip().lower()
        )
        if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
            raise UserError(f"The shard size {brief(self.shard_size)} is not a size such as 128MB.")
        object.__setattr__(self, "shard_size", min(size, 2**62))

    @property
    def gzip(self) -> bool:
        return self.compression == "gzip"


@dataclass(frozen=True)
class Job:
    spec: Spec
    base: str
    space: Workspace
    settings: Settings
    run: parallel.Run
    assets: dict[str, bytes]
    sources: dict[str, File]

    def may_stay_in_place(self) -> bool:
        """Whether adopted files might serve as shards as they are."""
        sources = [source for each in self.spec.splits.values() for source in each]
        return (
            self.settings.adopting
            and not (self.settings.gzip or self.spec.holdout)
            and not any(source.rename or source.derive or source.constants for source in sources)
            # The loader takes a label from the index, but a multilabel from the record.
            and all(feature.kind != "multilabel" for feature in self.spec.features.values())
        )

    def build(self, in_place: bool) -> Manifest | None:
        """Stages the dataset. None if it turns out that the sources cannot stay in place."""
        staged = self.space.staged
        work = storage.join(self.space.work, "in-place") if in_place else self.space.work
        files = [writing.write_file(staged, name, [data]) for name, data in self.assets.items()]
        if (chunks := self._encode(self.spec, work, in_place, None)) is None:
            return None
        _check_notation(chunks)
        read, choices = read_splits(self.spec, work, chunks)
        labelling = settle(self.spec, chunks, choices)
        if labelling.has_bad_cells:
            if in_place:
                return None
            work = storage.join(work, "again")
            chunks = self._encode(labelling.spec, work, False, labelling.unlabelled) or []
            read, choices = read_splits(self.spec, work, chunks)
        spec, rows_by_split = lay_out(labelling, read, choices)
        del read
        if in_place and not all(map(is_well_mixed, rows_by_split.values())):
            return None

        splits = {}
        for split, rows in rows_by_split.items():
            placement = (
                self._reference(split, rows, chunks) if in_place else self._write(split, rows, work)
            )
            cells = rows.cells()
            indexes, stamp = writing.write_indexes(split, rows, cells, placement, staged)
            files += indexes
            for name, keys in rows.row_keys(spec, "content", "numbers").items():
                files.append(
                    writing.write_file(staged, keys_file(spec, split, name), [keys.tobytes()])
                )
            # A holdout's parts have no order in common with the source.
            if not (split == "train" and spec.holdout) and (gaps := _gaps(split, chunks)):
                files.append(writing.write_file(staged, gaps_file(split), gaps))
            splits[split] = rows.describe(
                cells,
                placement.shards,
                int(placement.sizes.sum()),
                stamp,
                labelling.unlabelled.get(split, []),
            )
        for name, bitmap in _used_ids(chunks).items():
            files.append(writing.write_file(staged, used_ids_file(spec, name), [bitmap]))
        skipped = [
            json.dumps({"file": chunk.origin, "place": place, "reason": reason}).encode() + b"\n"
            for chunk in chunks
            for place, reason in chunk.problems
        ]
        if skipped:
            files.append(writing.write_file(staged, SKIPPED, skipped))
        return Manifest(
            spec=spec,
            splits=splits,
            compression="gzip" if self.settings.gzip else None,
            adopted=self.settings.adopting,
            skipped_rows=len(skipped),
            files=files,
        )

    def _encode(
        self, spec: Spec, work: str, in_place: bool, unlabelled: dict[str, list[str]] | None
    ) -> list[Summary] | None:
        """`unlabelled` is None until the labels are settled."""
        places = Places(data=self.base, assets=self.space.staged)
        bare = replace(spec, splits={})  # A DataFrame must not travel with every task.

        def task(number: int, chunk: Chunk) -> parallel.Task:
            if storage.exists(keys_path(work, number)):
                return partial(Summary.read, work, number)
            lacking = (unlabelled or {}).get(chunk.split, [])
            chunk = replace(chunk, features=[f for f in chunk.features if f.name not in lacking])
            is_lenient = unlabelled is None and not spec.is_training(chunk.split)
            return partial(encode_chunk, number, chunk, bare, places, work, in_place, is_lenient)

        chunks = []
        with tqdm(desc="encoding", unit=" rows", unit_scale=True, disable=None, leave=False) as bar:
            for chunk in self.run(itertools.starmap(task, enumerate(chunks_of(spec, self.base)))):
                if chunk.problems and self.settings.on_error == "fail":
                    place, reason = chunk.problems[0]
                    raise UserError(f"{chunk.origin}, {place}: {reason}")
                if in_place and not chunk.is_verbatim:
                    return None
                bar.update(chunk.rows)
                chunks.append(chunk)
        return chunks

    def _write(self, split: str, rows: Rows, work: str) -> writing.Placement:
        shard_bytes = max(
            int(self.settings.shard_size), int(rows.keys["size"].sum()) // _MAX_SHARDS
        )
        return writing.write_shards(
            split, rows, work, self.space.staged, shard_bytes, self.settings.gzip, self.run
        )

    def _reference(self, split: str, rows: Rows, chunks: list[Summary]) -> writing.Placement:
        firsts = np.flatnonzero(rows.keys["start"] == 0)
        counts = np.diff(firsts, append=len(rows)).tolist()
        shards = [
            replace(self.sources[chunks[rows.keys["chunk"][first]].origin], records=count)
            for first, count in zip(firsts, counts, strict=True)
        ]
        return writing.Placement(
            shards, np.arange(len(rows)), rows.keys["size"], rows.keys["check"]
        )


def _check_notation(chunks: list[Summary]) -> None:
    """Each column of each file, as a whole."""
    for origin, parts in itertools.groupby(chunks, lambda chunk: chunk.origin):
        columns: dict[str, notation.Styles] = {}
        for chunk in parts:
            for name, styles in chunk.styles.items():
                own = columns.setdefault(name, {})
                for style, (count, place, cell) in styles.items():
                    before, place, cell = own.get(style, (0, place, cell))
                    own[style] = before + count, place, cell
        for name, styles in columns.items():
            if found := notation.disagreement(styles, chunk.has_semicolons):
                raise UserError(f"{origin}, {chunk.unit} {found[0]}: column {name!r} {found[1]}")


def _gaps(split: str, chunks: list[Summary]) -> list[bytes]:
    lines, first = [], 0
    for chunk in (chunk for chunk in chunks if chunk.split == split):
        lines += [
            json.dumps({"before": first + row, "strings": strings}).encode() + b"\n"
            for row, strings in chunk.gaps
        ]
        first += chunk.rows
    return lines


def _used_ids(chunks: list[Summary]) -> dict[str, bytes]:
    bitmaps: dict[str, int] = {}
    for chunk in chunks:
        for name, bitmap in chunk.used_ids.items():
            bitmaps[name] = bitmaps.get(name, 0) | int.from_bytes(
                base64.b64decode(bitmap), "little"
            )
    return {
        name: bits.to_bytes(-(-bits.bit_length() // 8), "little") for name, bits in bitmaps.items()
    }
