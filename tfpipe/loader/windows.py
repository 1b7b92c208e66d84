"""Read and parse one host's part of a window, and hand it out batch by batch."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tfpipe.loader import reading
from tfpipe.loader.graphs import starts_of, take
from tfpipe.loader.plan import Plan
from tfpipe.loader.stages import mapped
from tfpipe.plumbing import limits
from tfpipe.plumbing.errors import UserError, check_range
from tfpipe.shards.manifest import Split

# From a bucket, as many windows are read at once as fit in this, and at least two.
_BYTES_AHEAD = 128 << 20
_MOST_AHEAD = 16
_PLAN_BYTES_A_ROW = 200


@dataclass(frozen=True)
class Host:
    """One input pipeline among `count`, each feeding `replicas` devices."""

    index: int = 0
    count: int = 1
    replicas: int = 1

    def __post_init__(self) -> None:
        check_range(1, limits.HOSTS, host_count=self.count)
        if not 0 <= self.index < self.count:
            raise UserError(f"`host_index` {self.index} is not one of {self.count} hosts.")

    @classmethod
    def of(cls, context: tf.distribute.InputContext) -> "Host":
        count = context.num_input_pipelines
        return cls(context.input_pipeline_id, count, context.num_replicas_in_sync // count)


class Batch(NamedTuple):
    """One replica's, or with a further axis in front, a window's."""

    size: tf.Tensor
    width: tf.Tensor
    slots: tf.Tensor
    """For each, its record's place in the window, `row_id`, cell and draw number."""


def read_ahead(plan: Plan, split: Split, host: Host) -> int:
    size = plan.window_rows * (split.record_bytes // split.rows // host.count + _PLAN_BYTES_A_ROW)
    return max(2, min(_BYTES_AHEAD // size, _MOST_AHEAD)) if plan.index.is_remote else 2


def read(
    plan: Plan, fields: dict[str, Any], window: tf.Tensor, steps: slice, host: Host, pad: bool
) -> tuple[Batch, dict]:
    """The host's batches in some of a window's steps, and their records' parsed `fields`."""
    entries, draws, buckets, rows = plan.window(window)
    starts, rows = starts_of(rows)[steps, None], rows[steps, None]
    full, widths = tf.unstack(take(np.array(plan.shapes), buckets[steps, None]), axis=2)
    parts, own = host.count * host.replicas, host.index * host.replicas + np.arange(host.replicas)
    firsts, ends = (tf.minimum((full if pad else rows) * n // parts, rows) for n in (own, own + 1))
    real = ends - firsts

    def by_batch(values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(tf.broadcast_to(values, tf.shape(real)), [-1])

    is_real = tf.sequence_mask(by_batch(real), plan.shapes[0].rows // parts)
    batch, slot = tf.unstack(real_slots := tf.where(is_real), 2, axis=1)
    picks = take(by_batch(starts + firsts), batch) + slot
    columns = reading.columns_of(take(entries, picks))
    parsed, places, filler = {}, picks, tf.constant(0, tf.int64)
    if fields:
        records, places = plan.index.records(columns)
        # Parsing a batch at a time would spend most of its time on starting threads.
        parsed = {
            key: _in_parts(each) for key, each in tf.io.parse_example(records, fields).items()
        }
        filler = tf.size(records, tf.int64) - 1
    # A filler row has the empty record, and a row_id and a cell of -1.
    blank = tf.stack([filler, -1, -1, 0])
    slots = tf.stack([places, columns["row_id"], columns["cell"], take(draws, picks)], 1)
    shape = tf.concat([tf.shape(is_real, tf.int64), [4]], 0)
    slots = tf.scatter_nd(real_slots, slots - blank, shape) + blank
    return Batch(by_batch(full // parts if pad else real), by_batch(widths), slots), parsed


def batches_of(batches: Batch, parsed: dict) -> tf.data.Dataset:
    """Each beside all of `parsed`, which is not copied."""
    slices = tf.data.Dataset.from_tensor_slices(batches)
    if not parsed:
        return mapped(slices, lambda batch: (batch, {}))
    return tf.data.Dataset.zip(slices, tf.data.Dataset.from_tensors(parsed).repeat())


def rows_of(parsed: dict, places: tf.Tensor) -> dict[str, Any]:
    return {
        key: tf.gather(tf.RaggedTensor.from_row_splits(*values, validate=False), places)
        if isinstance(values, tuple)
        else take(values, places)
        for key, values in parsed.items()
    }


def _in_parts(values: Any) -> Any:
    """tf.data would copy a ragged tensor, and so the whole window, for every batch."""
    return (values.values, values.row_splits) if isinstance(values, tf.RaggedTensor) else values
