"""Plan a window, read this host's part of it, decode a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tfpipe.errors import UserError
from tfpipe.features.base import Decoding, Feature
from tfpipe.features.picture import Picture
from tfpipe.features.tokens import Sequence as TokenSequence
from tfpipe.loader import plan as planning
from tfpipe.loader import reading
from tfpipe.loader.augmenting import Augment, Augmenter, make_augmenter
from tfpipe.loader.balance import Mix
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.plan import Buckets, Plan
from tfpipe.loader.reading import plain
from tfpipe.loader.selection import Selection
from tfpipe.shards import index

_READ_BYTES = 24 << 20
# Every read of a gzipped shard inflates it from its start, so a window should be one read.
_GZIP_READ_BYTES = 128 << 20
_FIRST_READ_BATCHES = 8
EXAMPLES_DECODED_TOGETHER = 32


@dataclass(frozen=True)
class Host:
    """One input pipeline among `count`, each feeding `replicas` devices."""

    index: int = 0
    count: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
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
    if augment and not any(isinstance(feature, Picture) for feature in outputs.values()):
        raise UserError("`augment` changes pictures, but no image or dicom feature is read.")
    for name in outputs:
        selection.check_decodable(name)
    window_rows = planning.WINDOW_ROWS
    if selection.manifest.compression:
        window_rows = min(window_rows, 1 + _GZIP_READ_BYTES * split.rows // split.record_bytes)
    plan = Plan(
        index_path=selection.index_path(by_cell=bool(mix.features)),
        mix=mix,
        shapes=planning.choose_shapes(split, buckets, batch_size, batch_tokens, replicas),
        randomness=randomness,
        most_window_rows=window_rows,
    )
    return Stream(selection, plan, outputs, make_augmenter(augment))


@dataclass(frozen=True)
class Stream:
    selection: Selection
    plan: Plan
    outputs: dict[str, Feature]
    augmenter: Augmenter

    def batches(
        self, host: Host, epochs: int | None, start_step: int, pad: bool
    ) -> tf.data.Dataset:
        """For each step, one batch for each of the host's replicas."""
        first, skipped = self.plan.locate(start_step)
        last = 2**62 if epochs is None else epochs * self.plan.windows_per_epoch

        @plain
        def reads(window: tf.Tensor) -> tf.data.Dataset:
            """In groups whose records fit in memory together."""
            is_first = tf.cast(window == first, tf.int64)
            batches = self._host_batches(window, is_first * skipped, host, pad)
            size = self._batches_per_read(host.count * host.replicas)
            # The very first group is small, so that the first batch need not wait for a window.
            head = min(size, _FIRST_READ_BATCHES) * (not self.selection.manifest.compression)
            rest = batches.skip(is_first * head).batch(size)
            return batches.take(is_first * head).batch(size).concatenate(rest)

        @plain
        def decode(columns: tuple, size: tf.Tensor, width: tf.Tensor) -> dict[str, Any]:
            return self._decode(columns, size, width, host.count * host.replicas if pad else None)

        dataset = (
            tf.data.Dataset.range(first, last)
            .flat_map(reads)
            .map(plain(lambda *read: self._read(*read)), num_parallel_calls=2)
            .unbatch()
            .map(decode, num_parallel_calls=tf.data.AUTOTUNE)
        )
        if epochs is None:
            dataset = dataset.apply(
                tf.data.experimental.assert_cardinality(tf.data.INFINITE_CARDINALITY)
            )
        elif self.plan.steps_per_epoch:
            steps = max(0, epochs * self.plan.steps_per_epoch - start_step)
            dataset = dataset.apply(tf.data.experimental.assert_cardinality(steps * host.replicas))
        options = tf.data.Options()
        # The hosts' shares are decided here; a strategy must not shard the stream again.
        options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
        return dataset.with_options(options)

    def examples(self, host: Host, epochs: int | None, start: int) -> tf.data.Dataset:
        """Single rows, without padding. `start` counts this host's."""
        assert self.plan.batch_size
        assert self.plan.steps_per_epoch
        full, rest = divmod(self.plan.mix.rows, self.plan.batch_size)
        rest = rest * (host.index + 1) // host.count - rest * host.index // host.count
        per_epoch = full * EXAMPLES_DECODED_TOGETHER + rest
        if not per_epoch:
            return self.examples(Host(), 0, 0)
        epoch, start = divmod(start, per_epoch)
        step, start = divmod(start, EXAMPLES_DECODED_TOGETHER)
        batches = self.batches(host, epochs, epoch * self.plan.steps_per_epoch + step, pad=False)
        rows = batches.unbatch().skip(start).map(plain(lambda row: _trimmed(row)))
        return rows.prefetch(2 * EXAMPLES_DECODED_TOGETHER)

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
            paths, gzip = self.selection.shard_paths(), bool(self.selection.manifest.compression)
            found = reading.read_rows(paths, tf.boolean_mask(entries, is_real), gzip)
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
