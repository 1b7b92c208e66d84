"""TFRecord framing: length, its checksum, the record, its checksum."""

import itertools
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import google_crc32c
import numpy as np
import pyarrow as pa

from tfpipe.plumbing import ragged, storage
from tfpipe.shards.example import concatenate

HEADER_BYTES, FRAME_BYTES = 12, 16

_HEADER = struct.Struct("<QI")
_GROUP_BYTES = 4 << 20
_EITHER_FRAMING = 47
_MAX_RECORD_BYTES = 2 << 30  # Protobuf's own limit.


class Damaged(ValueError):
    """The message continues the file's name."""


def _masked(crc: Any) -> Any:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _checksum(content: bytes) -> int:
    return _masked(google_crc32c.value(content))


def _checksums(contents: list[bytes]) -> np.ndarray:
    crcs = np.fromiter(map(google_crc32c.value, contents), np.uint64, len(contents))
    return _masked(crcs).astype("<u4")


def _fixed_width(rows: np.ndarray, width: int) -> pa.LargeBinaryArray:
    return ragged.binary(rows.view(np.uint8), np.arange(rows.nbytes // width + 1) * width)


def frame(records: pa.LargeBinaryArray, contents: list[bytes] | None = None) -> np.ndarray:
    """The bytes of a TFRecord file of `records`. `contents` are the same, if already listed."""
    sizes, size_of_row = np.unique(np.diff(ragged.bytes_of(records)[1]), return_inverse=True)
    headers = [_HEADER.pack(n, _checksum(struct.pack("<Q", n))) for n in sizes.tolist()]
    framed = concatenate(
        pa.array(headers, pa.large_binary()).take(size_of_row),
        records,
        _fixed_width(_checksums(contents or records.to_pylist()), 4),
    )
    return ragged.bytes_of(framed)[0]


def starts_like_records(start: bytes) -> bool:
    return len(start) >= _HEADER.size and _HEADER.unpack_from(start)[1] == _checksum(start[:8])


def is_compressed(path: str) -> bool:
    with storage.open_file(path, seeks=False) as file:
        return _starts_compressed(file.read(_HEADER.size))


def _starts_compressed(start: bytes) -> bool:
    """By gzip or by zlib, the two ways that TensorFlow knows."""
    return start.startswith((b"\x1f\x8b", b"\x78")) and not starts_like_records(start)


def _inflated(blocks: Iterator[bytes]) -> Iterator[bytes]:
    inflater, data = zlib.decompressobj(_EITHER_FRAMING), b""
    while data := data or next(blocks, b""):
        if inflater.eof:  # Files that were joined with `cat`.
            inflater = zlib.decompressobj(_EITHER_FRAMING)
        yield inflater.decompress(data, _GROUP_BYTES)
        data = inflater.unused_data or inflater.unconsumed_tail
    yield inflater.flush()
    if not inflater.eof:
        raise zlib.error("it is cut short")


def read_groups(path: str) -> Iterator[list[bytes]]:
    """Every record of a file, some megabytes at a time, with checksums checked."""
    count, rest, pending = 0, b"", bytearray()
    blocks = storage.blocks(path, _GROUP_BYTES)
    pieces: Iterator[bytes] = itertools.chain([start := next(blocks, b"")], blocks)
    pieces = _inflated(pieces) if _starts_compressed(start) else pieces
    try:
        for piece in itertools.chain(filter(None, pieces), [b""]):
            # Waiting for as much again as is left keeps a huge record from being copied often.
            if piece and len(pending) + len(piece) < len(rest):
                pending += piece
                continue
            group, rest = _whole_records(b"".join([rest, pending, piece]), count)
            count, pending = count + len(group), bytearray()
            if group:
                yield group
    except zlib.error as error:
        raise Damaged(f"is damaged after record {count}: {error}") from None
    if rest:
        raise Damaged(f"is cut short in record {count + 1}")


def _whole_records(data: bytes, before: int) -> tuple[list[bytes], bytes]:
    """The records that `data` holds in full, and what is left of it."""
    group: list[bytes] = []
    sizes: dict[bytes, int] = {}
    start, footers = 0, []
    while len(header := data[start : (body := start + _HEADER.size)]) == _HEADER.size:
        if (size := sizes.get(header)) is None:
            size = sizes[header] = _HEADER.unpack(header)[0]
            if not starts_like_records(header) or size > _MAX_RECORD_BYTES:
                number = before + len(group) + 1
                raise Damaged(f"is damaged, or not a TFRecord file, at record {number}")
        if (end := start + size + FRAME_BYTES) > len(data):
            break
        group.append(data[body : end - 4])
        footers.append(data[end - 4 : end])
        start = end
    if len(wrong := np.flatnonzero(_checksums(group) != np.frombuffer(b"".join(footers), "<u4"))):
        raise Damaged(f"is damaged: record {before + wrong[0] + 1} fails its checksum")
    return group, data[start:]
