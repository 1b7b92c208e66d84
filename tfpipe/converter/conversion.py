"""`tfpipe shard`: encode chunks, lay out rows, write shards, publish."""

import base64
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
from tqdm import tqdm

import tfpipe
from tfpipe import parallel, storage
from tfpipe.converter import workspace, writing
from tfpipe.converter.encoding import Summary, encode_chunk, keys_path
from tfpipe.converter.layout import Rows, is_well_mixed, lay_out
from tfpipe.converter.sources import chunks_of, inputs_of
from tfpipe.converter.workspace import Workspace
from tfpipe.errors import UserError, check_choice
from tfpipe.features.base import Places
from tfpipe.shards.manifest import SKIPPED, File, Manifest, used_ids_file
from tfpipe.spec import Spec, SpecLike, parse_spec, read_description

DEFAULT_SHARD_SIZE = "128MB"

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}
_MAX_SHARDS = 100_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    shard_size: int | str = DEFAULT_SHARD_SIZE
    compression: str | None = None
    on_error: str = "fail"
    workers: int | None = None
    engine: str = "local"
    adopting: bool = False

    def __post_init__(self) -> None:
        check_choice("compression", self.compression or "none", ("gzip", "none"))
        check_choice("on-error policy", self.on_error, ("fail", "skip"))
        found = re.fullmatch(r"(\d+\.?\d*)\s*([kmg]i?)?b?", str(self.shard_size).strip().lower())
        if not found or (size := int(float(found[1]) * _UNITS[found[2] or ""])) < 1:
            raise UserError(f"The shard size {self.shard_size!r} is not a size such as 128MB.")
        object.__setattr__(self, "shard_size", size)

    @property
    def gzip(self) -> bool:
        return self.compression == "gzip"


def shard(
    spec: SpecLike,
    output: storage.PathLike,
    *,
    data_dir: storage.PathLike | None = None,
    shard_size: int | str = DEFAULT_SHARD_SIZE,
    compression: str | None = None,
    on_error: str = "fail",
    workers: int | None = None,
    engine: str = "local",
) -> Manifest:
    """Converts the data that `spec` (a YAML file or a mapping) describes into shards.

    Run again, it continues unfinished work, and does nothing if spec and data are unchanged.
    """
    settings = Settings(
        shard_size=shard_size,
        compression=compression,
        on_error=on_error,
        workers=workers,
        engine=engine,
    )
    description, where, base = read_description(spec)
    base = storage.absolute(base if data_dir is None else data_dir)
    return convert(parse_spec(description, where), base, storage.absolute(output), settings)


def convert(spec: Spec, base: str, folder: str, settings: Settings) -> Manifest:
    files = {
        each.name: each.file
        for sources in spec.splits.values()
        for each in inputs_of(sources, base)
        if each.file
    }
    features = {}
    assets: dict[str, bytes] = {}
    for name, feature in spec.features.items():
        features[name], needed = feature.prepare(base)
        assets |= needed
    spec = replace(spec, features=features)

    with workspace.claim(folder):
        current = workspace.current_manifest(folder)
        if current and current.adopted != settings.adopting:
            verb = "adopt" if current.adopted else "shard"
            raise UserError(
                f"{folder} holds shards that `tfpipe {verb}` made. Give another folder."
            )
        sources = {
            name: File(path=path, bytes=storage.info(path).size, sha256=storage.sha256(path))
            for name, path in files.items()
        }
        fingerprint, input_bytes = _fingerprint(spec, base, sources, settings)
        space = Workspace(folder, fingerprint)
        may_stand = current and (settings.on_error == "skip" or not current.skipped_rows)
        if current and may_stand and space.is_done(current):
            workspace.discard_work(folder)
            return current
        space.drop_other_work()
        with parallel.start(settings.engine, settings.workers, input_bytes) as run:
            job = _Job(spec, base, space, settings, run, assets, sources)
            manifest = (job.may_stay_in_place() and job.build(True)) or job.build(False)
        assert manifest is not None
        space.publish(manifest)
        return manifest


def _fingerprint(
    spec: Spec, base: str, sources: dict[str, File], settings: Settings
) -> tuple[str, int]:
    """A digest of all that the output depends on, and the size of the input."""
    contents = [(name, file.sha256) for name, file in sources.items()]
    described = [tfpipe.__version__, spec.to_dict(), settings.shard_size, settings.gzip, contents]
    digest = hashlib.sha256(json.dumps(described).encode())
    size = sum(file.bytes for file in sources.values())
    all_files = all(source.files for each in spec.splits.values() for source in each)
    if not all_files or any(feature.reads_files for feature in spec.features.values()):
        for chunk in chunks_of(spec, base):
            digest.update(chunk.file_stamps.tobytes())
            size += int(chunk.file_stamps[:, 0].sum())
            if chunk.origin not in sources:
                for name, cells in chunk.block.columns.items():
                    size += cells.nbytes
                    digest.update(name.encode())
                    digest.update(pa.record_batch({name: cells}).serialize())
    return digest.hexdigest()[:32], size


@dataclass(frozen=True)
class _Job:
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
        chunks = []
        for chunk in self._encode(work, in_place):
            if in_place and not chunk.is_verbatim:
                return None
            chunks.append(chunk)
        spec, rows_by_split = lay_out(self.spec, work, chunks)
        if in_place and not all(map(is_well_mixed, rows_by_split.values())):
            return None

        splits = {}
        for split, rows in rows_by_split.items():
            placement = (
                self._reference(split, rows, chunks) if in_place else self._write(split, rows)
            )
            cells = rows.cells()
            files += writing.write_indexes(split, rows, cells, placement, staged)
            splits[split] = rows.describe(cells, placement.shards, int(placement.sizes.sum()))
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

    def _encode(self, work: str, in_place: bool) -> Iterator[Summary]:
        places = Places(data=self.base, assets=self.space.staged)
        spec = replace(self.spec, splits={})  # A DataFrame must not travel with every task.
        tasks = (
            partial(Summary.read, work, number)
            if storage.exists(keys_path(work, number))
            else partial(encode_chunk, number, chunk, spec, places, work, in_place)
            for number, chunk in enumerate(chunks_of(self.spec, self.base))
        )
        with tqdm(desc="encoding", unit=" rows", unit_scale=True, disable=None, leave=False) as bar:
            for chunk in self.run(tasks):
                if chunk.problems and self.settings.on_error == "fail":
                    place, reason = chunk.problems[0]
                    raise UserError(f"{chunk.origin}, {place}: {reason}")
                bar.update(chunk.rows)
                yield chunk

    def _write(self, split: str, rows: Rows) -> writing.Placement:
        shard_bytes = max(
            int(self.settings.shard_size), int(rows.keys["size"].sum()) // _MAX_SHARDS
        )
        return writing.write_shards(
            split, rows, self.space, shard_bytes, self.settings.gzip, self.run
        )

    def _reference(self, split: str, rows: Rows, chunks: list[Summary]) -> writing.Placement:
        firsts = np.flatnonzero(rows.keys["start"] == 0)
        counts = np.diff(firsts, append=len(rows)).tolist()
        shards = [
            replace(self.sources[chunks[rows.keys["chunk"][first]].origin], records=count)
            for first, count in zip(firsts, counts, strict=True)
        ]
        return writing.Placement(shards, np.arange(len(rows)), rows.keys["size"])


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
