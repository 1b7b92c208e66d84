"""The second kind of task: gather one shard's rows from the encoded chunks, and write it."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from tfpipe import parallel, ragged, storage
from tfpipe.converter.encoding import entries_path
from tfpipe.converter.layout import Rows
from tfpipe.shards import example, index, records
from tfpipe.shards.manifest import File

_PIECE_BYTES = 4 << 20
_ROWS_PER_PASS = 1 << 18
_GZIP_LEVEL = 2  # Level 6 takes three times as long and saves 5% more of token ids.
_GZIP_FRAMING = 31


@dataclass(frozen=True)
class Placement:
    """Where a split's rows lie. The arrays are in storage order."""

    shards: list[File]
    row_ids: np.ndarray
    sizes: np.ndarray
    checks: np.ndarray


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


def write_shards(
    split: str, rows: Rows, work: str, staged: str, shard_bytes: int, gzip: bool, run: parallel.Run
) -> Placement:
    label_entries = {
        name: example.entry(name, pa.array(each.members, pa.large_list(pa.int64())))
        for name, each in rows.labels.items()
    }

    def late_entries(row_ids: np.ndarray) -> pa.Array:
        """Those that were not known when the row was encoded."""
        labels = [
            each.take(rows.labels[name].codes[row_ids]) for name, each in label_entries.items()
        ]
        return example.concatenate(*labels, example.entry("row_id", ragged.singles(row_ids)))

    def record_sizes(row_ids: np.ndarray) -> np.ndarray:
        entries = rows.keys["size"][row_ids] + np.diff(ragged.bytes_of(late_entries(row_ids))[1])
        return example.example_sizes(entries) + records.FRAME_BYTES

    order = np.argsort(rows.keys["order"])
    passes = np.split(order, range(_ROWS_PER_PASS, len(order), _ROWS_PER_PASS))
    sizes = np.concatenate([record_sizes(row_ids) for row_ids in passes])
    parts = _equal_parts(order, sizes, shard_bytes)
    tasks = (
        partial(
            _write_shard,
            work,
            staged,
            f"{split}-{number:05d}-of-{len(parts):05d}.tfrecord{'.gz' * gzip}",
            {key: rows.keys[key][row_ids] for key in ("chunk", "start", "size")},
            late_entries(row_ids),
        )
        for number, row_ids in enumerate(parts)
    )
    shards, checks = zip(*run(tasks), strict=True)
    return Placement(list(shards), order, sizes, np.concatenate(checks))


def _stable_order(numbers: np.ndarray) -> np.ndarray:
    """In their narrowest type, for which NumPy has a radix sort."""
    return np.argsort(numbers.astype(np.min_scalar_type(numbers.max())), kind="stable")


def _equal_parts(items: np.ndarray, sizes: np.ndarray, part_bytes: int) -> list[np.ndarray]:
    starts = ragged.offsets_of(sizes)
    count = min(len(items), -(-int(starts[-1]) // part_bytes))
    cuts = np.unique(np.searchsorted(starts, np.arange(1, count) * starts[-1] // count))
    return np.split(items, cuts[(cuts > 0) & (cuts < len(items))])


def _write_shard(
    work: str, staged: str, name: str, keys: dict[str, np.ndarray], late_entries: pa.Array
) -> tuple[File, np.ndarray]:
    """The file, and the check of each of its records."""
    receipt = storage.join(work, f"{name}.receipt")
    if storage.exists(receipt):
        described, _, stored = storage.read(receipt).partition(b"\n")
        return File(**json.loads(described)), np.frombuffer(stored, np.int32)
    by_chunk = _stable_order(keys["chunk"])
    groups = np.split(by_chunk, np.flatnonzero(np.diff(keys["chunk"][by_chunk])) + 1)
    entries = pa.concat_arrays([_read_entries(work, keys, group) for group in groups])
    places = np.argsort(by_chunk)
    checks = np.empty(len(places), np.int32)

    def framed(part: np.ndarray) -> np.ndarray:
        examples = example.examples(entries.take(places[part]), late_entries.take(part))
        contents = examples.to_pylist()
        checks[part] = index.checks_of(contents)
        return records.frame(examples, contents)

    pieces = map(framed, _equal_parts(np.arange(len(places)), keys["size"] + 64, _PIECE_BYTES))
    file = write_file(staged, name, _gzip(pieces) if name.endswith(".gz") else pieces, len(places))
    storage.write(receipt, json.dumps(asdict(file)).encode() + b"\n" + checks.tobytes())
    return file, checks


def _read_entries(work: str, keys: dict[str, np.ndarray], rows: np.ndarray) -> pa.Array:
    first = int(keys["start"][rows[0]])
    starts = keys["start"][rows] - first
    ends = starts + keys["size"][rows]
    with storage.open_file(entries_path(work, keys["chunk"][rows[0]])) as file:
        # The gaps are rows that went to other splits.
        return ragged.slices(file.read_at(int(ends[-1]), first), starts, ends)


def _gzip(pieces: Iterable) -> Iterator[bytes]:
    compressor = zlib.compressobj(_GZIP_LEVEL, wbits=_GZIP_FRAMING)
    yield from map(compressor.compress, pieces)
    yield compressor.flush()


def write_indexes(
    split: str, rows: Rows, cells: np.ndarray, placement: Placement, folder: str
) -> tuple[list[File], str]:
    """The two files, and their stamp."""
    counts = np.array([file.records for file in placement.shards])
    firsts = ragged.offsets_of(counts)[:-1]
    starts = ragged.offsets_of(placement.sizes)[:-1]
    row_ids = placement.row_ids
    columns = {
        "shard": np.repeat(np.arange(len(counts), dtype=np.int32), counts),
        "record": ragged.ranges(np.zeros_like(counts), counts).astype(np.int32),
        "offset": starts - np.repeat(starts[firsts], counts),
        "size": placement.sizes,
        "length": rows.keys["length"][row_ids],
        "cell": cells[row_ids],
        "row_id": row_ids,
        "check": placement.checks,
    }
    folds = rows.folds()[row_ids]
    digest = hashlib.sha256("".join(file.sha256 for file in placement.shards).encode())
    for values in (columns["length"], columns["cell"], folds):
        digest.update(values.astype("<i4").data)
    pages = index.Pages(digest.digest()[: index.STAMP_BYTES])
    table = index.table_of(columns)
    files = [
        write_file(
            folder,
            index.file_name(split, by_cell),
            pages.write(table, _stable_order(groups)),
        )
        for by_cell, groups in ((False, folds), (True, columns["cell"]))
    ]
    return files, pages.stamp.hex()
