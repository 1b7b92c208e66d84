"""Cut a window of drawn rows into global batches of a few fixed shapes."""

from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tfpipe.loader.drawing import Randomness


class Shape(NamedTuple):
    rows: int
    width: int


@dataclass(frozen=True)
class Groups:
    """The full batches of each bucket, and then one last batch of whatever is left."""

    buckets: tf.Tensor
    rows: tf.Tensor
    steps: tf.Tensor


def bucket_of(lengths: tf.Tensor, shapes: list[Shape]) -> tf.Tensor:
    widths = tf.constant([shape.width for shape in shapes[:-1]], tf.int64)
    return tf.searchsorted(widths, lengths, out_type=tf.int64)


def make_groups(bucket: tf.Tensor, shapes: list[Shape]) -> Groups:
    """Rows that do not fill a batch move up a bucket, so only the last batch needs filler."""
    up_to = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(bucket), bucket, len(shapes)))
    widest = tf.reduce_max(bucket)
    sizes = tf.constant([shape.rows for shape in shapes], tf.int64)
    up_to *= tf.cast(tf.range(len(shapes), dtype=tf.int64) <= widest, tf.int64)
    used = tf.scan(
        lambda used, each: used + tf.maximum(each[0] - used, 0) // each[1] * each[1],
        (up_to, sizes),
        tf.constant(0, tf.int64),
    )
    rows = used - tf.pad(used[:-1], [[1, 0]])
    left = tf.size(bucket, tf.int64) - used[-1:]
    return Groups(
        buckets=tf.concat([tf.range(len(shapes), dtype=tf.int64), [widest]], 0),
        rows=tf.concat([rows, left], 0),
        steps=tf.concat([rows // sizes, tf.minimum(left, 1)], 0),
    )


def order_steps(groups: Groups, randomness: Randomness, window: tf.Tensor) -> tuple:
    """The batches, numbered group by group, in the order of their steps; and each step's group."""
    group = _repeat_numbers(groups.steps)
    is_last = tf.cast(group == tf.size(groups.steps, tf.int64) - 1, tf.int64)
    batches = _sort(is_last, randomness.integers(1, window, tf.size(group)))
    return batches, tf.gather(group, batches)


def arrange(
    bucket: tf.Tensor, phase: tf.Tensor, groups: Groups, randomness: Randomness, window: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The rows' order, and each step's bucket and number of rows.

    A group's rows are sorted by phase and dealt to its batches like cards. So copies of a row land
    in different batches, and a given slot of all batches is filled from one stretch of storage,
    which lets each host read only its own.
    """
    count = tf.size(bucket)
    noise = randomness.integers(2, window, count)
    by_bucket = _sort(bucket, noise)
    group = _repeat_numbers(groups.rows)
    steps = tf.gather(groups.steps, group)
    # With one batch there is nothing to deal, and it would come in the same order every epoch.
    phase = tf.cast(tf.gather(phase, by_bucket) * 2**31, tf.int64)
    if randomness.shuffle:
        phase = tf.where(steps > 1, phase, randomness.integers(3, window, count))
    by_phase = tf.gather(by_bucket, _sort(group, phase))

    start = tf.gather(tf.cumsum(groups.rows, exclusive=True), group)
    rank = tf.range(count, dtype=tf.int64) - start
    slot = rank // steps
    turn = tf.gather(randomness.integers(4, window, count), start + slot * steps)
    batch = tf.gather(tf.cumsum(groups.steps, exclusive=True), group) + (rank + turn) % steps

    batches, step_groups = order_steps(groups, randomness, window)
    step_rows = tf.gather(groups.rows // tf.maximum(groups.steps, 1), step_groups)
    step = tf.gather(tf.math.invert_permutation(batches), batch)
    place = tf.gather(tf.cumsum(step_rows, exclusive=True), step) + slot
    order = tf.gather(by_phase, tf.math.invert_permutation(place))
    return order, tf.gather(groups.buckets, step_groups), step_rows


def _sort(major: tf.Tensor, minor: tf.Tensor) -> tf.Tensor:
    """`minor` is below 2**31. Ties keep their order."""
    return tf.argsort(major * 2**31 + minor, stable=True)


def _repeat_numbers(counts: tf.Tensor) -> tf.Tensor:
    ends = tf.cumsum(counts)
    return tf.searchsorted(ends, tf.range(ends[-1]), "right", tf.int64)
