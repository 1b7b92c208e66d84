"""Given where records lie, read them: in runs where they are close, by seeking where not."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from tfpipe.loader.graphs import count_below, order_of, plain, starts_of, take
from tfpipe.loader.stages import flat_mapped, mapped

UNREADABLE = (
    "This file does not read as it did when the shards were opened. If they were not converted "
    "again meanwhile, `tfpipe verify` tells whether it is damaged or cannot be reached:"
)

_RUN_BYTES = 16 << 20
_BYTES_IN_FLIGHT = 64 << 20
_MOST_IN_FLIGHT = 32
_MOST_PIECES = 1 << 20  # The most that `interleave` takes from one input in a row.


@dataclass(frozen=True)
class Medium:
    gap_bytes: int
    """A seek costs about as much as reading this far."""
    buffer_bytes: int = 256 << 10
    piece_records: int = 4096
    compression: str = ""
    is_remote: bool = False


DISK = Medium(gap_bytes=16 << 10)
BUCKET = Medium(gap_bytes=1 << 20, buffer_bytes=2 * _RUN_BYTES, is_remote=True)
# A seek in a gzipped file inflates all that it skips, so such a file is one run.
GZIP = Medium(gap_bytes=2**62, piece_records=64, compression="GZIP")
GZIP_IN_BUCKET = Medium(2**62, _RUN_BYTES // 2, 64, "GZIP", is_remote=True)


def stop_unless(is_right: tf.Tensor, paths: tf.Tensor) -> tf.Operation:
    """Names the first of `paths`, which may be empty if all is right."""
    return tf.raw_ops.Assert(condition=is_right, data=[UNREADABLE, paths[:1]])


@functools.cache
def reader(medium: Medium) -> Callable[..., tuple[tf.Tensor, tf.Tensor]]:
    """`_read`, traced once for indexes and shards, and for all streams."""
    signature = [tf.TensorSpec([None], dtype) for dtype in (tf.string, *[tf.int64] * 4)]
    return tf.function(functools.partial(_read, medium), signature, autograph=False)


def _read(
    medium: Medium,
    paths: tf.Tensor,
    file: tf.Tensor,
    record: tf.Tensor,
    offset: tf.Tensor,
    size: tf.Tensor,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The distinct records that the vectors describe and an empty one; and the place of each."""
    keys = file * 2**31 + record
    order = order_of(keys)
    is_distinct = _changes(take(keys, order))
    places = take(_number(is_distinct), tf.math.invert_permutation(order))
    firsts = take(order, _places_of(is_distinct))
    file, record, offset, size = (take(each, firsts) for each in (file, record, offset, size))

    ends = offset + size
    area = file if medium.compression else file * 2**31 + offset // _RUN_BYTES
    starts_run = _changes(area) | (offset - tf.roll(ends, 1, 0) > medium.gap_bytes)
    run, first = _number(starts_run), _places_of(starts_run)
    place = record - take(take(record, first), run)
    counts = tf.math.segment_max(place, run) + 1
    starts, run_paths = take(offset, first), take(paths, take(file, first))
    buffers = tf.minimum(tf.math.segment_max(ends, run) - starts, medium.buffer_bytes)

    # A run arrives in pieces, so that the records passed over are never all in memory.
    pieces_in_run = (counts - 1) // medium.piece_records + 1
    piece = take(starts_of(pieces_in_run), run) + place // medium.piece_records
    numbers = tf.range(expected := tf.reduce_sum(pieces_in_run))
    bounds = [count_below(piece, numbers + past) for past in (0, 1)]
    place_in_piece = place % medium.piece_records

    @plain
    def open_run(path: tf.Tensor, start: tf.Tensor, count: tf.Tensor, buffer: tf.Tensor) -> object:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=path,
            compression_type=medium.compression,
            buffer_size=buffer,
            byte_offsets=start,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return records.take(count).batch(tf.minimum(count, medium.piece_records))

    def select(wanted: tuple, records: tf.Tensor) -> tuple:
        number, start, end = wanted
        return number, _packed(take(records, place_in_piece[start:end]))

    runs = tf.data.Dataset.from_tensor_slices((run_paths, starts, counts, buffers))
    if medium.is_remote and not medium.compression:
        mean = tf.reduce_mean(tf.pad(buffers, [[0, 1]])) + 1
        at_once = tf.clip_by_value(_BYTES_IN_FLIGHT // mean, 1, _MOST_IN_FLIGHT)
        pieces = runs.interleave(open_run, at_once, _MOST_PIECES, at_once, deterministic=True)
    else:
        pieces = flat_mapped(runs, open_run)
    # TensorFlow's own errors do not name the file, so a failure shows as a missing piece instead.
    last = tf.constant(-1, tf.int64), _packed(tf.constant([b""]))
    wanted = tf.data.Dataset.from_tensor_slices((numbers, *bounds))
    arrived, packed = (
        mapped(tf.data.Dataset.zip(wanted, pieces), select)
        .ignore_errors(log_warning=True)
        .concatenate(tf.data.Dataset.from_tensors(last))
        .batch(expected + 1)
        .get_single_element()
    )
    whole = tf.argmin(tf.cast(arrived == tf.range(tf.size(arrived, tf.int64)), tf.int32))
    culprits = take(paths, take(file, _places_of(piece == whole)))
    with tf.control_dependencies([stop_unless(whole == expected, culprits)]):
        _, records = tf.raw_ops.RaggedTensorFromVariant(
            encoded_ragged=packed, input_ragged_rank=0, output_ragged_rank=1, Tvalues=tf.string
        )
    records.set_shape([None])
    return records, places


def _packed(records: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.RaggedTensorToVariant(
        rt_nested_splits=[], rt_dense_values=records, batched_input=False
    )


def _changes(values: tf.Tensor) -> tf.Tensor:
    """Where a vector of values of 0 or more differs from the place before."""
    return values != tf.pad(values, [[1, 0]], constant_values=-1)[:-1]


def _number(starts: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(starts, tf.int64)) - 1


def _places_of(flags: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(tf.where(flags), 1)
