"""TFRecord framing: length, its checksum, the record, its checksum."""

import gzip
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from tfpipe import ragged, storage
from tfpipe.shards.example import concatenate

FRAME_BYTES = 16

_HEADER = struct.Struct("<QI")
_MAX_RECORD_BYTES = 2 << 30  # Protobuf's own limit.


class Damaged(ValueError):
    """The message continues the file's name."""


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(content: bytes) -> int:
    return _masked(google_crc32c.value(content))


def _fixed_width(rows: np.ndarray, width: int) -> pa.LargeBinaryArray:
    return ragged.binary(rows.view(np.uint8), np.arange(rows.nbytes // width + 1) * width)


def frame(records: pa.LargeBinaryArray) -> np.ndarray:
    """The bytes of a TFRecord file that holds `records`."""
    sizes, size_of_row = np.unique(np.diff(ragged.bytes_of(records)[1]), return_inverse=True)
    headers = [_HEADER.pack(n, _checksum(struct.pack("<Q", n))) for n in sizes.tolist()]
    crcs = np.fromiter(map(google_crc32c.value, records.to_pylist()), np.uint64, len(records))
    framed = concatenate(
        pa.array(headers, pa.large_binary()).take(size_of_row),
        records,
        _fixed_width(_masked(crcs).astype("<u4"), 4),
    )
    return ragged.bytes_of(framed)[0]


def starts_like_records(start: bytes) -> bool:
    return len(start) >= _HEADER.size and _HEADER.unpack_from(start)[1] == _checksum(start[:8])


def is_gzipped(path: str) -> bool:
    with storage.open_file(path) as file:
        start = file.read(_HEADER.size)
    return start.startswith(b"\x1f\x8b") and not starts_like_records(start)


def read_records(path: str) -> Iterator[bytes]:
    """Every record of a plain or gzipped file, with both checksums checked."""
    number, is_packed = 0, is_gzipped(path)
    with pa.BufferedInputStream(storage.open_file(path), 1 << 20) as stored:
        file = gzip.GzipFile(fileobj=stored, mode="rb") if is_packed else stored
        try:
            while header := file.read(_HEADER.size):
                number += 1
                size = int.from_bytes(header[:8], "little")
                if not starts_like_records(header) or size > _MAX_RECORD_BYTES:
                    raise Damaged(f"is damaged, or not a TFRecord file, at record {number}")
                record, footer = file.read(size), file.read(4)
                if len(footer) < 4:
                    raise Damaged(f"is cut short in record {number}")
                if int.from_bytes(footer, "little") != _checksum(record):
                    raise Damaged(f"is damaged: record {number} fails its checksum")
                yield record
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise Damaged(f"is damaged after record {number}: {error}") from None
