"""Given where records lie, read them: in runs where they are close, by seeking where not."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import tensorflow as tf

from tfpipe import storage
from tfpipe.shards import index

F = TypeVar("F", bound=Callable)

# A seek costs about as much as reading this many bytes of small records.
_LOCAL_GAP_BYTES = 16 << 10
_REMOTE_GAP_BYTES = 4 << 20
_REMOTE_READS_IN_FLIGHT = 16
_PIECE_RECORDS = 4096
_RUN_BYTES = 8 << 20
_MOST_PIECES = 1 << 20  # The most that `interleave` takes from one input in a row.
_BUFFER_BYTES = 256 << 10
UNREADABLE = (
    "This file does not read as it did when the shards were opened. "
    "If they were not converted again meanwhile, run `tfpipe verify`:"
)


def plain(function: F) -> F:
    """Skips AutoGraph, whose source rewriting would double the wait for the first batch."""
    return tf.autograph.experimental.do_not_convert(function)


def read_records(
    paths: list[str],
    file: tf.Tensor,
    record: tf.Tensor,
    offset: tf.Tensor,
    size: tf.Tensor,
    gzip: bool = False,
) -> tf.Tensor:
    """The records that the int64 vectors describe, in their order. Each is read once."""
    is_remote = storage.is_remote(paths[0])
    names = tf.constant(paths)
    keys = file * 2**31 + record
    order = tf.argsort(keys)
    is_distinct = _changes(tf.gather(keys, order))
    distinct_of = tf.gather(_number(is_distinct), tf.math.invert_permutation(order))
    firsts = tf.boolean_mask(order, is_distinct)
    file, record, offset, size = (tf.gather(each, firsts) for each in (file, record, offset, size))

    # A seek in a gzipped file inflates all that it skips, so such a file is one run.
    starts_run = _changes(file)
    if not gzip:
        gaps = offset - tf.roll(offset + size, 1, 0)
        starts_run |= gaps > (_REMOTE_GAP_BYTES if is_remote else _LOCAL_GAP_BYTES)
        starts_run |= _changes(offset // _RUN_BYTES)
    run = _number(starts_run)
    first = tf.where(starts_run)[:, 0]
    place = record - tf.gather(tf.gather(record, first), run)
    counts = tf.math.segment_max(place, run) + 1
    spans = tf.math.segment_max(offset + size, run) - tf.gather(offset, first)
    buffers = tf.minimum(spans, _RUN_BYTES if is_remote else _BUFFER_BYTES)
    runs = (tf.gather(names, tf.gather(file, first)), tf.gather(offset, first), counts, buffers)

    # A run arrives in pieces, so that the records passed over are never all in memory.
    piece_records = max(1, _PIECE_RECORDS // (64 if gzip else 1))
    pieces_in_run = (counts - 1) // piece_records + 1
    piece = tf.gather(tf.cumsum(pieces_in_run, exclusive=True), run) + place // piece_records
    numbers = tf.range(tf.reduce_sum(pieces_in_run))
    bounds = (tf.searchsorted(piece, numbers, side) for side in ("left", "right"))
    place_in_piece = place % piece_records

    @plain
    def open_run(name: tf.Tensor, start: tf.Tensor, count: tf.Tensor, buffer: tf.Tensor) -> object:
        variant = tf.raw_ops.TFRecordDatasetV2(
            filenames=name,
            compression_type="GZIP" if gzip else "",
            buffer_size=buffer,
            byte_offsets=start,
        )
        records = tf.data.experimental.from_variant(variant, tf.TensorSpec([], tf.string))
        return records.take(count).batch(tf.minimum(count, piece_records))

    @plain
    def select(wanted: tuple, records: tf.Tensor) -> tuple:
        number, start, end = wanted
        kept = tf.gather(records, place_in_piece[start:end])
        packed = tf.raw_ops.RaggedTensorToVariant(
            rt_nested_splits=[], rt_dense_values=kept, batched_input=False
        )
        return number, packed

    in_flight = _REMOTE_READS_IN_FLIGHT if is_remote and not gzip else None
    pieces = tf.data.Dataset.from_tensor_slices(
        (runs[0][:, None], runs[1][:, None], *runs[2:])
    ).interleave(open_run, in_flight or 1, _MOST_PIECES, in_flight, True if in_flight else None)
    # TensorFlow's own errors do not name the file, so a failure shows as a missing piece instead.
    # The last, empty piece makes sure that there is a batch.
    end = tf.constant(-1, tf.int64), select((0, 0, 0), tf.constant([], tf.string))[1]
    arrived, packed = (
        tf.data.Dataset.zip(tf.data.Dataset.from_tensor_slices((numbers, *bounds)), pieces)
        .map(select)
        .ignore_errors(log_warning=True)
        .concatenate(tf.data.Dataset.from_tensors(end))
        .batch(tf.size(numbers, tf.int64) + 1)
        .get_single_element()
    )
    whole = tf.reduce_sum(tf.cast(arrived == tf.range(tf.size(arrived, tf.int64)), tf.int64))
    culprit = tf.gather(names, file[tf.searchsorted(piece, whole[None])[0] :][:1])
    check = tf.debugging.Assert(whole == tf.size(numbers, tf.int64), [UNREADABLE, culprit])
    with tf.control_dependencies([check]):
        _, records = tf.raw_ops.RaggedTensorFromVariant(
            encoded_ragged=packed, input_ragged_rank=0, output_ragged_rank=1, Tvalues=tf.string
        )
    return tf.ensure_shape(tf.gather(records, distinct_of), [None])


def _changes(values: tf.Tensor) -> tf.Tensor:
    """Where a vector of values of 0 or more differs from the place before."""
    return values != tf.concat([tf.constant([-1], values.dtype), values], 0)[:-1]


def _number(starts: tf.Tensor) -> tf.Tensor:
    return tf.cumsum(tf.cast(starts, tf.int64)) - 1


def _only_if(is_right: tf.Tensor, paths: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """`values`, unless a flag is false: then the stream stops, naming the path beside that flag."""
    culprit = tf.gather(paths, tf.where(~is_right)[:1, 0])
    with tf.control_dependencies(
        [tf.debugging.Assert(tf.reduce_all(is_right), [UNREADABLE, culprit])]
    ):
        return tf.identity(values)


def column(entries: tf.Tensor, name: str) -> tf.Tensor:
    return tf.cast(entries[..., index.COLUMNS.index(name)], tf.int64)


@dataclass(frozen=True)
class Index:
    """A split's files, as one manifest described them. What it returns is of that dataset."""

    path: str
    pages: index.Pages
    shard_paths: list[str]
    gzip: bool
    manifest_path: str
    manifest_fingerprint: bytes

    def read(self, positions: tf.Tensor) -> tf.Tensor:
        """int32 `[positions, index.COLUMNS]`."""
        numbers, page_of = tf.unique(positions // index.PAGE_ROWS, tf.int64)
        size, split = self.pages.framed_bytes, self.pages.entry_bytes
        zeros = tf.zeros_like(numbers)
        content = read_records([self.path], zeros, numbers, numbers * size, zeros + size)
        if self.pages.stamp:
            stamps = tf.strings.substr(content, -index.STAMP_BYTES, index.STAMP_BYTES)
            is_ours = tf.reduce_all(stamps == self.pages.stamp)[None]
            content = _only_if(is_ours, [self.path], content)
        else:
            content = self._if_manifest_stands(content)
        entries = tf.io.decode_raw(content, tf.int32)[:, : split // 4]
        entries = tf.reshape(entries, [-1, self.pages.columns])
        return tf.gather(entries, page_of * index.PAGE_ROWS + positions % index.PAGE_ROWS)

    def records(self, entries: tf.Tensor) -> tf.Tensor:
        high, low = column(entries, "offset_high"), column(entries, "offset_low")
        shards, numbers, sizes = (column(entries, name) for name in ("shard", "record", "size"))
        offsets = high * 2**index.OFFSET_BITS + low
        found = read_records(self.shard_paths, shards, numbers, offsets, sizes, self.gzip)
        if not self.pages.stamp:
            return self._if_manifest_stands(found)
        is_ours = checks_of(found) == entries[:, index.COLUMNS.index("check")]
        wrong = tf.math.unsorted_segment_sum(
            tf.cast(~is_ours, tf.int32), shards, len(self.shard_paths)
        )
        return _only_if(wrong == 0, self.shard_paths, found)

    def _if_manifest_stands(self, values: tf.Tensor) -> tf.Tensor:
        """Format 1 marks neither pages nor records, but a conversion takes its manifest first."""
        with tf.control_dependencies([values]):
            now = tf.fingerprint(tf.io.read_file(tf.identity(self.manifest_path))[None])
        stands = tf.reduce_all(now == list(self.manifest_fingerprint), axis=1)
        return _only_if(stands, [self.manifest_path], values)


def checks_of(records: tf.Tensor) -> tf.Tensor:
    """As `index.checks_of`."""
    return tf.bitcast(tf.fingerprint(records)[:, :4], tf.int32)
