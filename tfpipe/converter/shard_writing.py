"""The last kind of task: write one shard and its rare file. And then a split's indexes."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from tfpipe.converter.placing import Placement
from tfpipe.converter.rows import Rows
from tfpipe.converter.shuffling import Spots
from tfpipe.plumbing import ragged, storage
from tfpipe.shards import example, index, records
from tfpipe.shards.manifest import File

_GZIP_LEVEL = 2  # Level 6 takes three times as long and saves 5% more of token ids.
_GZIP_FRAMING = 31


@dataclass(frozen=True)
class Written:
    shard: File
    rare: File | None
    checks: np.ndarray
    """Of each record."""


def write_file(folder: str, name: str, pieces: Iterable, count: int | None = None) -> File:
    digest, size = hashlib.sha256(), 0
    with storage.create(storage.join(folder, name)) as file, ThreadPoolExecutor(1) as hasher:
        hashed = None
        for piece in pieces:
            if hashed:
                hashed.result()
            hashed = hasher.submit(digest.update, piece)  # While the next piece is made.
            file.write(piece)
            size += len(piece)
    return File(path=name, bytes=size, sha256=digest.hexdigest(), records=count)


def receipt_name(shard: str) -> str:
    return f"{shard}.receipt"


def read_receipt(work: str, shard: str) -> Written:
    described, _, checks = storage.read(storage.join(work, receipt_name(shard))).partition(b"\n")
    files = [file and File(**file) for file in json.loads(described)]
    return Written(files[0], files[1], np.frombuffer(checks, np.int32))


def write_shard(
    staged: str, name: str, rare_name: str, spots: Spots, late_entries: pa.Array, rare: np.ndarray
) -> Written:
    """`rare` are the rows of the rare file, numbered within the shard."""
    entries, checks = spots.read(), np.empty(len(spots.size), np.int32)

    def framed(rows: np.ndarray, notes_checks: bool = True) -> np.ndarray:
        examples = example.examples(entries.take(rows), late_entries.take(rows))
        contents = examples.to_pylist()
        if notes_checks:
            checks[rows] = index.checks_of(contents)
        return records.frame(examples, contents)

    pieces = map(framed, spots.pieces())
    shard = write_file(staged, name, _gzip(pieces) if name.endswith(".gz") else pieces, len(checks))
    copy = None
    if len(rare):
        again = (framed(rare[rows], notes_checks=False) for rows in spots.take(rare).pieces())
        copy = write_file(staged, rare_name, again, len(rare))
    described = json.dumps([asdict(shard), copy and asdict(copy)]).encode()
    storage.write(
        storage.join(spots.work, receipt_name(name)), described + b"\n" + checks.tobytes()
    )
    return Written(shard, copy, checks)


def _gzip(pieces: Iterable) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FRAMING)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def write_indexes(
    split: str, rows: Rows, placement: Placement, written: list[Written], folder: str
) -> tuple[list[File], str]:
    """The two files, and their stamp."""
    row_ids, rare = placement.row_ids, [places for places in placement.rare if len(places)]
    places = np.concatenate([np.arange(len(rows), dtype=np.int32), *rare], dtype=np.int32)
    counts = np.concatenate([np.diff(placement.bounds), list(map(len, rare))]).astype(np.int64)
    starts = ragged.offsets_of(sizes := placement.sizes[places])[:-1]
    cells, lengths, folds = (
        each[row_ids] for each in (rows.cells, rows.keys["length"], rows.folds())
    )
    table = index.table_of(
        {
            "shard": np.repeat(np.arange(len(counts), dtype=np.int32), counts),
            "record": ragged.ranges(np.zeros_like(counts), counts).astype(np.int32),
            "offset": starts - np.repeat(starts[ragged.offsets_of(counts)[:-1]], counts),
            "size": sizes,
            "length": lengths[places],
            "cell": cells[places],
            "row_id": row_ids[places],
            "check": np.concatenate([each.checks for each in written])[places],
        }
    )
    files = [file for each in written for file in (each.shard, each.rare) if file]
    digest = hashlib.sha256("".join(file.sha256 for file in files).encode())
    for values in (lengths, cells, folds):
        digest.update(values.astype("<i4").data)
    pages = index.Pages(digest.digest()[: index.STAMP_BYTES])
    copies = len(rows) + ragged.stable_order(cells[places[len(rows) :]])
    orders = ragged.stable_order(folds), np.concatenate([ragged.stable_order(cells), copies])
    return [
        write_file(folder, index.file_name(split, by_cell), pages.write(table, order))
        for by_cell, order in zip((False, True), orders, strict=True)
    ], pages.stamp.hex()
