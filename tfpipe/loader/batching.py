"""Cut a window of drawn rows into global batches of a few fixed shapes."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfpipe.loader.drawing import Randomness
from tfpipe.loader.graphs import count_below, order_of, starts_of, take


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
    return count_below(widths, lengths)


def make_groups(bucket: tf.Tensor, shapes: list[Shape]) -> Groups:
    """Rows that do not fill a batch move up a bucket, so only the last batch needs filler."""
    widest = tf.reduce_max(bucket)
    up_to = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(bucket), bucket, len(shapes)))
    up_to *= tf.cast(tf.range(len(shapes), dtype=tf.int64) <= widest, tf.int64)
    sizes = tf.constant([shape.rows for shape in shapes], tf.int64)
    so_far = [zero := tf.constant(0, tf.int64)]
    for rows, size in zip(tf.unstack(up_to), tf.unstack(sizes), strict=True):
        so_far.append(so_far[-1] + tf.maximum(rows - so_far[-1], zero) // size * size)
    used = tf.stack(so_far[1:])
    rows = used - tf.stack(so_far[:-1])
    left = [tf.size(bucket, tf.int64) - so_far[-1]]
    return Groups(
        buckets=tf.concat([np.arange(len(shapes)), [widest]], 0),
        rows=tf.concat([rows, left], 0),
        steps=tf.concat([rows // sizes, tf.minimum(left, 1)], 0),
    )


def order_steps(groups: Groups, randomness: Randomness, window: tf.Tensor) -> tuple:
    """The batches, numbered group by group, in the order of their steps; and each step's group."""
    group = _repeat_numbers(groups.steps)
    is_last = tf.cast(group == tf.size(groups.steps, tf.int64) - 1, tf.int64)
    batches = _sort(is_last, randomness.integers(1, window, tf.size(group)))
    return batches, take(group, batches)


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
    steps = take(groups.steps, group)
    # With one batch there is nothing to deal, and it would come in the same order every epoch.
    phase = tf.cast(take(phase, by_bucket) * 2**31, tf.int64)
    if randomness.shuffle:
        phase = tf.where(steps > 1, phase, randomness.integers(3, window, count))
    by_phase = take(by_bucket, _sort(group, phase))

    start = take(starts_of(groups.rows), group)
    rank = tf.range(count, dtype=tf.int64) - start
    slot = rank // steps
    turn = take(randomness.integers(4, window, count), start + slot * steps)
    batch = take(starts_of(groups.steps), group) + (rank + turn) % steps

    batches, step_groups = order_steps(groups, randomness, window)
    step_rows = take(groups.rows // tf.maximum(groups.steps, 1), step_groups)
    step = take(tf.math.invert_permutation(batches), batch)
    place = take(starts_of(step_rows), step) + slot
    order = take(by_phase, tf.math.invert_permutation(place))
    return order, take(groups.buckets, step_groups), step_rows


def _sort(major: tf.Tensor, minor: tf.Tensor) -> tf.Tensor:
    """`minor` is below 2**31. Ties keep their order."""
    return order_of(major * 2**31 + minor)


def _repeat_numbers(counts: tf.Tensor) -> tf.Tensor:
    """[2, 0, 1] gives [0, 0, 2]."""
    return count_below(tf.cumsum(counts) - 1, tf.range(tf.reduce_sum(counts, 0)))
