"""Plan a window, read this host's part of it, decode a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from tfpipe import limits
from tfpipe.errors import UserError, check_range
from tfpipe.features.base import Decoding, Feature
from tfpipe.features.picture import Picture
from tfpipe.features.tokens import Sequence as TokenSequence
from tfpipe.loader import plan as planning
from tfpipe.loader import reading
from tfpipe.loader.augmenting import Augment, Augmenter, make_augmenter
from tfpipe.loader.balance import Mix
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.passes import epoch_by_epoch
from tfpipe.loader.plan import Buckets, Plan
from tfpipe.loader.reading import plain
from tfpipe.loader.selection import Selection
from tfpipe.shards import index

_READ_BYTES = 24 << 20
# Every read of a gzipped shard inflates it from its start, so a window should be one read.
_GZIP_READ_BYTES = 128 << 20
_FIRST_READ_BATCHES = 8
EXAMPLES_DECODED_TOGETHER = 32

Epochs = int | Literal["next"] | None
"""How many, counted from the first; or one more with each pass; or without end."""


@dataclass(frozen=True)
class Host:
    """One input pipeline among `count`, each feeding `replicas` devices."""

    index: int = 0
    count: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
        check_range(1, limits.BATCH_ROWS // EXAMPLES_DECODED_TOGETHER, host_count=self.count)
        if not 0 <= self.index < self.count:
            raise UserError(f"`host_index` {self.index} is not one of {self.count} hosts.")

    @classmethod
    def of(cls, context: tf.distribute.InputContext) -> "Host":
        count = context.num_input_pipelines
        return cls(context.input_pipeline_id, count, context.num_replicas_in_sync // count)


def open_stream(
    selection: Selection,
    *,
    features: str | Sequence[str] | None,
    mix: Mix,
    buckets: Buckets,
    batch_size: int | None,
    batch_tokens: int | None = None,
    replicas: int,
    randomness: Randomness,
    augment: Augment = None,
) -> "Stream":
    split, outputs = selection.split, selection.outputs(features)
    if not any(isinstance(feature, TokenSequence) for feature in outputs.values()):
        if batch_tokens:
            raise UserError("`batch_tokens` needs a text or tokens feature. Give `batch_size`.")
        buckets = None
    augmenter = make_augmenter(augment, [f for f in outputs.values() if isinstance(f, Picture)])
    for name in outputs:
        selection.check_decodable(name)
    window_rows = planning.WINDOW_ROWS
    if selection.manifest.compression:
        window_rows = min(window_rows, 1 + _GZIP_READ_BYTES * split.rows // split.record_bytes)
    plan = Plan(
        index=selection.index(by_cell=bool(mix.features)),
        mix=mix,
        shapes=planning.choose_shapes(split, buckets, batch_size, batch_tokens, replicas),
        randomness=randomness,
        most_window_rows=window_rows,
    )
    return Stream(selection, plan, outputs, augmenter)


@dataclass(frozen=True)
class Stream:
    selection: Selection
    plan: Plan
    outputs: dict[str, Feature]
    augmenter: Augmenter

    def batches(self, host: Host, epochs: Epochs, start_step: int, pad: bool) -> tf.data.Dataset:
        """For each step, one batch for each of the host's replicas."""
        plan, (window, skipped) = self.plan, self.plan.locate(start_step)
        first, earlier = divmod(window, plan.windows_per_epoch)
        length = plan.steps_per_epoch and plan.steps_per_epoch * host.replicas
        if epochs == "next":
            passed = start_step * host.replicas % length if length else earlier + skipped
            batches = epoch_by_epoch(
                lambda epoch: self._batches(host, epoch, epoch + 1, window, skipped, pad),
                first,
                length,
                passed,
            )
            count = None if passed else length
        else:
            batches = self._batches(host, first, epochs, window, skipped, pad)
            count = length and max(0, (epochs or 0) * length - start_step * host.replicas)
        if epochs is None:
            count = tf.data.INFINITE_CARDINALITY
        if count is not None:
            batches = batches.apply(tf.data.experimental.assert_cardinality(count))
        return _unsharded(batches)

    def examples(self, host: Host, epochs: Epochs, start: int) -> tf.data.Dataset:
        """Single rows, without padding. `start` counts this host's."""
        assert self.plan.batch_size
        assert self.plan.steps_per_epoch
        full, rest = divmod(self.plan.mix.rows, self.plan.batch_size)
        rest = rest * (host.index + 1) // host.count - rest * host.index // host.count
        length = full * EXAMPLES_DECODED_TOGETHER + rest
        if not length:
            return self.examples(Host(), 0, 0)
        first, passed = divmod(start, length)
        step, in_batch = divmod(passed, EXAMPLES_DECODED_TOGETHER)
        window, skipped = self.plan.locate(first * self.plan.steps_per_epoch + step)

        def rows(begin: Any, end: Any) -> tf.data.Dataset:
            batches = self._batches(host, begin, end, window, skipped, pad=False)
            kept = batches.unbatch().skip(tf.cast(begin == first, tf.int64) * in_batch)
            return kept.map(plain(lambda row: _trimmed(row))).prefetch(
                2 * EXAMPLES_DECODED_TOGETHER
            )

        if epochs == "next":
            return _unsharded(epoch_by_epoch(lambda n: rows(n, n + 1), first, length, passed))
        return _unsharded(rows(first, epochs))

    def _batches(
        self, host: Host, begin: Any, end: Any, first: int, skipped: int, pad: bool
    ) -> tf.data.Dataset:
        """Of epochs `begin` to `end`, but nothing before step `skipped` of window `first`."""
        windows = self.plan.windows_per_epoch
        start = tf.maximum(tf.cast(begin, tf.int64) * windows, first)

        @plain
        def reads(window: tf.Tensor) -> tf.data.Dataset:
            """In groups whose records fit in memory together."""
            is_first = tf.cast(window == start, tf.int64)
            batches = self._host_batches(
                window, tf.cast(window == first, tf.int64) * skipped, host, pad
            )
            size = self._batches_per_read(host.count * host.replicas)
            # The very first group is small, so that the first batch need not wait for a window.
            head = min(size, _FIRST_READ_BATCHES) * (not self.selection.manifest.compression)
            rest = batches.skip(is_first * head).batch(size)
            return batches.take(is_first * head).batch(size).concatenate(rest)

        @plain
        def decode(columns: tuple, size: tf.Tensor, width: tf.Tensor) -> dict[str, Any]:
            return self._decode(columns, size, width, host.count * host.replicas if pad else None)

        return (
            tf.data.Dataset.range(start, 2**62 if end is None else end * windows)
            .flat_map(reads)
            .map(plain(lambda *read: self._read(*read)), num_parallel_calls=2)
            .unbatch()
            .map(decode, num_parallel_calls=tf.data.AUTOTUNE)
        )

    def _host_batches(self, window: tf.Tensor, skipped: tf.Tensor, host: Host, pad: bool) -> Any:
        """The index entries of the host's batches in a window."""
        entries, draws, buckets, rows = self.plan.window(window)
        starts = tf.cumsum(rows, exclusive=True)[skipped:, None]
        shapes = tf.gather(tf.constant(self.plan.shapes, tf.int64), buckets[skipped:])
        rows, parts = rows[skipped:, None], host.count * host.replicas
        edges = host.index * host.replicas + tf.range(host.replicas + 1, dtype=tf.int64)
        cuts = tf.minimum((shapes[:, :1] if pad else rows) * edges // parts, rows)
        firsts = tf.reshape(starts + cuts[:, :-1], [-1])
        real = tf.reshape(cuts[:, 1:] - cuts[:, :-1], [-1])
        shapes = tf.repeat(shapes, host.replicas, axis=0)

        slots = tf.range(self.plan.shapes[0].rows // parts, dtype=tf.int64)
        picks = tf.where(slots < real[:, None], firsts[:, None] + slots, 0)
        sizes = shapes[:, 0] // parts if pad else real
        table = (tf.gather(entries, picks), tf.gather(draws, picks), real, sizes, shapes[:, 1])
        return tf.data.Dataset.from_tensor_slices(table)

    def _batches_per_read(self, parts: int) -> int:
        split = self.selection.split
        budget = 2 * _GZIP_READ_BYTES if self.selection.manifest.compression else _READ_BYTES
        rows = sum(shape.rows for shape in self.plan.shapes) / len(self.plan.shapes) / parts
        most = self.plan.window_rows // (self.plan.shapes[-1].rows // parts) + parts
        return max(1, min(most, int(budget * split.rows / split.record_bytes / rows)))

    def _read(self, entries: tf.Tensor, draws: tf.Tensor, real: tf.Tensor, *shapes: Any) -> tuple:
        """Reads and parses a group of batches. Every result starts with `[batches, slots]`."""
        is_real = tf.sequence_mask(real, tf.shape(entries)[1])
        grid = tf.shape(is_real, tf.int64)

        def by_batch(values: Any) -> Any:
            if isinstance(values, tf.RaggedTensor):
                splits = tf.cast(tf.range(grid[0] + 1) * grid[1], values.row_splits.dtype)
                return tf.RaggedTensor.from_row_splits(values, splits, validate=False)
            return tf.reshape(values, grid)

        parsed = {}
        if fields := {key: how for f in self.outputs.values() for key, how in f.fields().items()}:
            found = self.plan.index.records(tf.boolean_mask(entries, is_real))
            records = tf.RaggedTensor.from_row_lengths(found, real, validate=False)
            records = tf.reshape(records.to_tensor("", shape=grid), [-1])
            # Parsing a batch at a time would spend most of its time on starting threads.
            parsed = {
                key: by_batch(each) for key, each in tf.io.parse_example(records, fields).items()
            }
        # A filler row is an empty record with row_id -1, and the cell before the first.
        row_ids = tf.where(is_real, reading.column(entries, "row_id"), -1)
        cells = tf.where(is_real, entries[..., index.COLUMNS.index("cell")] + 1, 0)
        return (parsed, row_ids, cells, draws), *shapes

    def _decode(self, columns: tuple, size: tf.Tensor, width: tf.Tensor, parts: int | None) -> dict:
        """`parts` is the number of replicas, if batches are padded."""
        rows = self.plan.batch_size // parts if parts and self.plan.batch_size else None
        if not rows:
            columns = tf.nest.map_structure(lambda each: _first_rows(each, size), columns)
        parsed, row_ids, cells, draws = columns
        for name, strata in self.selection.split.cell_strata.items():
            if name in self.outputs and name not in parsed:
                parsed[name] = tf.gather([0, *strata], cells)
        seeds = tf.stack([tf.ones_like(draws) * self.plan.randomness.key(6), draws], axis=1)
        decoding = Decoding(parsed, row_ids >= 0, width, seeds, self.augmenter.random_crop)

        decoded = {"row_id": row_ids, "sample_weight": tf.cast(decoding.is_real, tf.float32)}
        for feature in dict.fromkeys(self.outputs.values()):
            values = feature.decode(decoding)
            if isinstance(feature, Picture):
                values[feature.name] = self.augmenter(values[feature.name], seeds)
            decoded |= {key: value for key, value in values.items() if key in self.outputs}
        only_width = self.plan.shapes[0].width if len(self.plan.shapes) == 1 else None
        return with_static_shape(decoded, rows, only_width)


def _unsharded(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """The hosts' shares are decided here; a strategy must not shard the stream again."""
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return dataset.with_options(options)


def with_static_shape(batch: Any, rows: int | None, width: int | None) -> Any:
    if not isinstance(batch, dict):
        return tf.ensure_shape(batch, [rows, *batch.shape[1:]])
    if "input_ids" in batch and all(each.shape.rank == 2 for each in tf.nest.flatten(batch)):
        return {name: tf.ensure_shape(ids, [rows, width]) for name, ids in batch.items()}
    return {key: with_static_shape(value, rows, width) for key, value in batch.items()}


def _first_rows(values: Any, count: tf.Tensor) -> Any:
    if not isinstance(values, tf.RaggedTensor):
        return values[:count]
    splits = values.row_splits[: count + 1]  # A tenth of the ops of `values[:count]`.
    return tf.RaggedTensor.from_row_splits(values.values[: splits[-1]], splits, validate=False)


def _trimmed(row: dict[str, Any]) -> dict[str, Any]:
    return {
        key: {name: ids[: tf.reduce_sum(value["attention_mask"])] for name, ids in value.items()}
        if isinstance(value, dict)
        else value
        for key, value in row.items()
    }
