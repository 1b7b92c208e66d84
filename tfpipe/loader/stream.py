"""The dataset: windows, read ahead, and their batches, decoded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import tensorflow as tf

from tfpipe.features.base import Decoding, Feature
from tfpipe.features.picture import Picture
from tfpipe.loader import plan as planning
from tfpipe.loader import windows
from tfpipe.loader.augmenting import Augment, Augmenter, make_augmenter
from tfpipe.loader.balance import Mix
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.graphs import plain, take
from tfpipe.loader.passes import epoch_by_epoch
from tfpipe.loader.plan import Buckets, Plan
from tfpipe.loader.selection import Selection
from tfpipe.loader.stages import flat_mapped, mapped, untuned
from tfpipe.loader.windows import Batch, Host
from tfpipe.plumbing import runtime
from tfpipe.plumbing.errors import UserError

_FIRST_READ_BATCHES = 4
EXAMPLES_DECODED_TOGETHER = 32
CELL = "row_id/cell"

Epochs = int | Literal["next"] | None
"""How many, counted from the first; or one more with each pass; or without end."""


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
    if not any(feature.has_length for feature in outputs.values()):
        if batch_tokens:
            raise UserError("`batch_tokens` needs a text or tokens feature. Give `batch_size`.")
        buckets = None
    augmenter = make_augmenter(augment, [f for f in outputs.values() if isinstance(f, Picture)])
    shapes = planning.choose_shapes(split, buckets, batch_size, batch_tokens, replicas)
    plan = Plan(
        selection.index(by_cell=bool(mix.features)),
        mix,
        shapes,
        randomness,
        *planning.choose_window(split, shapes, mix, bool(selection.manifest.compression)),
    )
    if plan.index.is_remote:
        runtime.warn_of_unbounded_gcs_reads()
    return Stream(selection, plan, outputs, augmenter)


@dataclass(frozen=True)
class Stream:
    selection: Selection
    plan: Plan
    outputs: dict[str, Feature]
    augmenter: Augmenter
    gives_cells: bool = False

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
        else:
            batches = self._batches(host, first, epochs, window, skipped, pad)
        return _finished(batches, epochs, length, start_step * host.replicas)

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
            return mapped(kept, _trimmed).prefetch(2 * EXAMPLES_DECODED_TOGETHER)

        if epochs != "next":
            return _finished(rows(first, epochs), epochs, length, start)
        # Of unknown size, or Keras would stop before a remainder that is dropped, and so the end.
        examples = epoch_by_epoch(lambda n: rows(n, n + 1), first, length, passed)
        return _finished(examples, epochs, None, start)

    def _batches(
        self, host: Host, begin: Any, end: Any, first: int, skipped: int, pad: bool
    ) -> tf.data.Dataset:
        """Of epochs `begin` to `end`, but nothing before step `skipped` of window `first`."""
        per_epoch = self.plan.windows_per_epoch
        fields = {key: how for each in self.outputs.values() for key, how in each.fields().items()}
        start = tf.maximum(tf.cast(begin, tf.int64) * per_epoch, first)
        # A disk can seek, so its first batches are read apart and need not wait for a window.
        has_head = per_epoch > 1 and not (self.plan.index.is_remote or self.plan.index.gzip)

        def read(number: tf.Tensor) -> tuple:
            window = tf.maximum(number, start)
            begin, end = tf.cast(window == first, tf.int64) * skipped, tf.constant(2**31, tf.int64)
            if has_head:
                head_end = begin + _FIRST_READ_BATCHES
                begin, end = (
                    tf.where(number == start, head_end, begin),
                    tf.where(number < start, head_end, end),
                )
            return windows.read(self.plan, fields, window, slice(begin, end), host, pad)

        @plain
        def decode(batch: Batch, parsed: dict) -> dict[str, Any]:
            return self._decode(batch, parsed, host.count * host.replicas if pad else None)

        stop = 2**62 if end is None else tf.cast(end, tf.int64) * per_epoch
        ahead = windows.read_ahead(self.plan, self.selection.split, host)
        numbers = tf.data.Dataset.range(start - tf.cast((start < stop) & has_head, tf.int64), stop)
        batches = flat_mapped(mapped(numbers, read, ahead), windows.batches_of)
        return batches.map(decode, num_parallel_calls=tf.data.AUTOTUNE)

    def _decode(self, batch: Batch, window: dict, parts: int | None) -> dict:
        """`parts` is the number of replicas, if batches are padded."""
        rows = self.plan.batch_size // parts if parts and self.plan.batch_size else None
        slots = batch.slots if rows else batch.slots[: batch.size]
        places, row_ids, cells, draws = tf.unstack(slots, 4, axis=1)
        parsed = windows.rows_of(window, places)
        for name, strata in self.selection.split.cell_strata.items():
            if name in self.outputs and name not in parsed:
                parsed[name] = take([0, *strata], cells + 1)
        seeds = tf.stack([tf.ones_like(draws) * self.plan.randomness.key(6), draws], axis=1)
        decoding = Decoding(parsed, row_ids >= 0, batch.width, seeds, self.augmenter.cropping)

        decoded = {"row_id": row_ids, "sample_weight": tf.cast(decoding.is_real, tf.float32)}
        if self.gives_cells:
            decoded[CELL] = cells
        for feature in dict.fromkeys(self.outputs.values()):
            values = feature.decode(decoding)
            if isinstance(feature, Picture):
                values[feature.name] = self.augmenter(values[feature.name], seeds)
            decoded |= {key: value for key, value in values.items() if key in self.outputs}
        only_width = self.plan.shapes[0].width if len(self.plan.shapes) == 1 else None
        return with_static_shape(decoded, rows, only_width)


def _finished(
    dataset: tf.data.Dataset, epochs: Epochs, length: int | None, start: int
) -> tf.data.Dataset:
    """With its size, if that is known. `length` is an epoch's, and `start` elements are passed."""
    if epochs == "next":
        count = None if length and start % length else length
    elif epochs is None:
        count = tf.data.INFINITE_CARDINALITY
    else:
        count = length and max(0, epochs * length - start)
    if count is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(count))
    # The hosts' shares are decided here; a strategy must not shard the stream again.
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    return untuned(dataset).with_options(options)


def with_static_shape(
    batch: Any, rows: int | None, width: int | None, declare: Callable = tf.ensure_shape
) -> Any:
    if not isinstance(batch, dict):
        return declare(batch, [rows, *batch.shape[1:]])
    if "input_ids" in batch and all(each.shape.rank == 2 for each in tf.nest.flatten(batch)):
        return {name: declare(ids, [rows, width]) for name, ids in batch.items()}
    return {key: with_static_shape(value, rows, width, declare) for key, value in batch.items()}


def _trimmed(row: dict[str, Any]) -> dict[str, Any]:
    return {
        key: {name: ids[: tf.reduce_sum(value["attention_mask"])] for name, ids in value.items()}
        if isinstance(value, dict)
        else value
        for key, value in row.items()
    }
