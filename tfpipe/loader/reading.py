"""Index entries by their numbers, and records by their entries, checked against the manifest."""

from dataclasses import dataclass

import tensorflow as tf

from tfpipe.loader import records
from tfpipe.loader.graphs import take
from tfpipe.plumbing import storage
from tfpipe.shards import index


def columns_of(entries: tf.Tensor) -> dict[str, tf.Tensor]:
    """In int64. Format 1 lacks the last."""
    columns = tf.unstack(tf.cast(entries, tf.int64), axis=-1)
    return dict(zip(index.COLUMNS, columns, strict=False))


def checks_of(contents: tf.Tensor) -> tf.Tensor:
    """As `index.checks_of`."""
    return tf.cast(tf.bitcast(tf.fingerprint(contents), tf.int64), tf.int32)


@dataclass(frozen=True)
class Index:
    """A split's files, as one manifest described them. What it returns is of that dataset."""

    path: str
    pages: index.Pages
    record_paths: list[str]
    gzip: bool
    manifest_path: str
    manifest_fingerprint: bytes

    @property
    def is_remote(self) -> bool:
        return storage.is_remote(self.record_paths[0])

    def read(self, positions: tf.Tensor) -> tf.Tensor:
        """int32 `[positions, index.COLUMNS]`."""
        numbers, page_of = tf.unique(positions // index.PAGE_ROWS)
        size, zeros = self.pages.framed_bytes, tf.zeros_like(numbers)
        read = records.reader(records.BUCKET if storage.is_remote(self.path) else records.DISK)
        pages, places = read(
            path := tf.constant([self.path]), zeros, numbers, numbers * size, zeros + size
        )
        pages = take(pages, places)
        if self.pages.stamp:
            stamps = tf.strings.substr(pages, -index.STAMP_BYTES, index.STAMP_BYTES)
            check = records.stop_unless(tf.reduce_all(stamps == self.pages.stamp), path)
        else:
            check = self._check_manifest(pages)
        with tf.control_dependencies([check]):
            entries = tf.io.decode_raw(
                tf.strings.substr(pages, 0, self.pages.entry_bytes), tf.int32
            )
        entries = tf.reshape(entries, [-1, self.pages.columns])
        return take(
            entries, page_of * index.PAGE_ROWS + tf.cast(positions % index.PAGE_ROWS, tf.int32)
        )

    def records(self, columns: dict[str, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """Some entries' distinct records and an empty one; and each entry's place among them."""
        on_disk, in_bucket = (
            (records.GZIP, records.GZIP_IN_BUCKET) if self.gzip else (records.DISK, records.BUCKET)
        )
        offsets = columns["offset_high"] * 2**index.OFFSET_BITS + columns["offset_low"]
        paths = tf.constant(self.record_paths)
        found, places = records.reader(in_bucket if self.is_remote else on_disk)(
            paths, columns["shard"], columns["record"], offsets, columns["size"]
        )
        if self.pages.stamp:
            wrong = tf.where(take(checks_of(found), places) != tf.cast(columns["check"], tf.int32))
            culprits = take(paths, tf.gather_nd(columns["shard"], wrong))
            check = records.stop_unless(tf.size(wrong) == 0, culprits)
        else:
            check = self._check_manifest(found)
        with tf.control_dependencies([check]):
            return found, tf.identity(places)

    def _check_manifest(self, after: tf.Tensor) -> tf.Operation:
        """Format 1 marks neither pages nor records, but a conversion takes its manifest first."""
        with tf.control_dependencies([after]):
            now = tf.fingerprint(tf.io.read_file(tf.identity(self.manifest_path))[None])
        stands = tf.reduce_all(now == list(self.manifest_fingerprint))
        return records.stop_unless(stands, tf.constant([self.manifest_path]))
