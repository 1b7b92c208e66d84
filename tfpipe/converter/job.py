"""A conversion's steps: encode chunks, lay out rows, write shards and indexes."""

import base64
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from tqdm import tqdm

from tfpipe.converter import shard_writing, shuffling
from tfpipe.converter.chunk_encoding import Summary, encode_chunk, entries_name, keys_name
from tfpipe.converter.labelling import settle
from tfpipe.converter.placing import Late, Placement, place_rows
from tfpipe.converter.rows import Rows, is_well_mixed, lay_out, read_splits
from tfpipe.converter.settings import Settings
from tfpipe.converter.shard_writing import Written
from tfpipe.converter.shuffling import Spots
from tfpipe.converter.sources import Chunk, chunks_of
from tfpipe.converter.workspace import Workspace
from tfpipe.features import notation
from tfpipe.features.base import Places
from tfpipe.plumbing import parallel, ragged, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import SKIPPED, File, Manifest, gaps_file, keys_file, used_ids_file
from tfpipe.spec.schema import Spec

Stored = tuple[Placement, list[Written]]


@dataclass(frozen=True)
class Job:
    spec: Spec
    base: str
    space: Workspace
    settings: Settings
    run: parallel.Run
    assets: dict[str, bytes]
    sources: dict[str, File]
    catalog: storage.Catalog

    def may_stay_in_place(self) -> bool:
        """Whether adopted files might serve as shards as they are."""
        sources = [source for each in self.spec.splits.values() for source in each]
        return (
            self.settings.adopting
            and not (self.settings.gzip or self.spec.holdout)
            and all(storage.is_streamable(file.path) for file in self.sources.values())
            and not any(source.rename or source.derive or source.constants for source in sources)
            # The loader takes a label from the index, but a multilabel from the record.
            and all(feature.kind != "multilabel" for feature in self.spec.features.values())
        )

    def build(self, in_place: bool) -> Manifest | None:
        """Stages the dataset. None if it turns out that the sources cannot stay in place."""
        staged = self.space.staged
        work = storage.join(self.space.work, "in-place") if in_place else self.space.work
        files = [
            shard_writing.write_file(staged, name, [data]) for name, data in self.assets.items()
        ]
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

        if in_place:
            stored = {split: self._reference(rows, chunks) for split, rows in rows_by_split.items()}
        else:
            stored = self._write(rows_by_split, work, len(chunks))
        splits = {}
        for split, rows in rows_by_split.items():
            placement, written = stored.pop(split)
            indexes, stamp = shard_writing.write_indexes(split, rows, placement, written, staged)
            files += indexes
            for name, keys in rows.row_keys(spec, "content", "numbers").items():
                files.append(
                    shard_writing.write_file(staged, keys_file(spec, split, name), [keys.tobytes()])
                )
            # A holdout's parts have no order in common with the source.
            if not (split == "train" and spec.holdout) and (gaps := _gaps(split, chunks)):
                files.append(shard_writing.write_file(staged, gaps_file(split), gaps))
            rare_rows = placement.row_ids[np.concatenate(placement.rare)]
            splits[split] = rows.describe(
                shards=[each.shard for each in written],
                rare_files=[each.rare for each in written if each.rare],
                rare_cells=np.flatnonzero(np.bincount(rows.cells[rare_rows])).tolist(),
                record_bytes=int(placement.sizes.sum()),
                stamp=stamp,
                unlabelled=labelling.unlabelled.get(split, []),
            )
        for name, bitmap in _used_ids(chunks).items():
            files.append(shard_writing.write_file(staged, used_ids_file(spec, name), [bitmap]))
        skipped = [
            json.dumps({"file": chunk.origin, "place": place, "reason": reason}).encode() + b"\n"
            for chunk in chunks
            for place, reason in chunk.problems
        ]
        if skipped:
            files.append(shard_writing.write_file(staged, SKIPPED, skipped))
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
        finished = storage.files_in(work, recursive=False)

        def task(number: int, chunk: Chunk) -> parallel.Task:
            if keys_name(number) in finished:
                return partial(Summary.read, work, number)
            lacking = (unlabelled or {}).get(chunk.split, [])
            chunk = replace(chunk, features=[f for f in chunk.features if f.name not in lacking])
            is_lenient = unlabelled is None and not spec.is_training(chunk.split)
            return partial(encode_chunk, number, chunk, bare, places, work, in_place, is_lenient)

        chunks = []
        with tqdm(desc="encoding", unit=" rows", unit_scale=True, disable=None, leave=False) as bar:
            numbered = enumerate(chunks_of(spec, self.base, self.catalog))
            for chunk in self.run(itertools.starmap(task, numbered)):
                if chunk.problems and self.settings.on_error == "fail":
                    place, reason = chunk.problems[0]
                    raise UserError(f"{chunk.origin}, {place}: {reason}")
                if in_place and not chunk.is_verbatim:
                    return None
                bar.update(chunk.rows)
                chunks.append(chunk)
        return chunks

    def _write(self, splits: dict[str, Rows], work: str, chunks: int) -> dict[str, Stored]:
        """All splits together, since a holdout shares its chunks with the training rows."""
        settings, finished = self.settings, storage.files_in(work, recursive=False)
        share = 0 if settings.gzip else settings.rare_share
        placed = {
            n: place_rows(rows, int(settings.shard_size), share) for n, rows in splits.items()
        }
        where = (
            np.concatenate([splits[n].keys[key][each.row_ids] for n, each in placed.items()])
            for key in ("chunk", "start", "size")
        )
        spots = Spots(work, np.array(list(map(entries_name, range(chunks)))), *where)
        bounds = ragged.offsets_of(np.concatenate([np.diff(p.bounds) for p in placed.values()]))
        spots = shuffling.gather(spots, bounds, finished, self.run)

        def tasks() -> Iterator[parallel.Task]:
            among_all = itertools.starmap(slice, itertools.pairwise(bounds))
            for split, placement in placed.items():
                late, count = Late(splits[split]), len(placement.rare)
                for number, (first, end) in enumerate(itertools.pairwise(placement.bounds)):
                    name = f"{split}-{number:05d}-of-{count:05d}.tfrecord{'.gz' * settings.gzip}"
                    own = next(among_all)
                    if shard_writing.receipt_name(name) in finished:
                        yield partial(shard_writing.read_receipt, work, name)
                        continue
                    yield partial(
                        shard_writing.write_shard,
                        self.space.staged,
                        name,
                        f"{split}.rare-{number:05d}",
                        spots.take(own),
                        late.entries(placement.row_ids[first:end]),
                        placement.rare[number] - first,
                    )

        written = iter(list(self.run(tasks())))
        return {n: (each, [next(written) for _ in each.rare]) for n, each in placed.items()}

    def _reference(self, rows: Rows, chunks: list[Summary]) -> Stored:
        bounds = np.append(np.flatnonzero(rows.keys["start"] == 0), len(rows))
        written = [
            Written(
                replace(
                    self.sources[chunks[rows.keys["chunk"][first]].origin], records=end - first
                ),
                None,
                rows.keys["check"][first:end],
            )
            for first, end in itertools.pairwise(bounds.tolist())
        ]
        rare = [np.zeros(0, np.int64)] * len(written)
        return Placement(np.arange(len(rows)), rows.keys["size"], bounds, rare), written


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
