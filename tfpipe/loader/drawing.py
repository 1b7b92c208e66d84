"""Which row each position of an epoch holds: the resampling, decided without reading a record.

Positions are dealt to classes in proportion to their quotas. A class's draws go round its rows
in storage order and carry on in the next epoch, so its rows take turns; the rows that an epoch
does not reach are the rejected ones. All is a closed formula, so any window can be planned alone.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfpipe import ragged
from tfpipe.loader.balance import Mix


@dataclass(frozen=True)
class Randomness:
    """Stateless, so that every host draws the same. Without `shuffle` every draw is zero."""

    seed: int
    shuffle: bool

    def integers(self, purpose: int, number: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
        if not self.shuffle:
            return tf.zeros([count], tf.int64)
        key = tf.stack([tf.constant(self.key(purpose), tf.int64), tf.cast(number, tf.int64)])
        return tf.random.stateless_uniform([count], key, 0, 2**31, tf.int64, alg="philox")

    def key(self, purpose: int) -> int:
        return (self.seed * 16 + purpose) % 2**63


def interleave(
    positions: tf.Tensor, bounds: tf.Tensor, low: tf.Tensor, high: tf.Tensor, most_groups: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """Merges groups `low` to `high - 1` evenly; returns each position's group and rank in it.

    Group g has `bounds[g + 1] - bounds[g]` items. The groups are halved again and again, and each
    time positions go left at the left half's rate, like the steps of a rastered line.
    """

    def halve(positions: tf.Tensor, low: tf.Tensor, high: tf.Tensor) -> tuple:
        middle = (low + high + 1) // 2
        start = tf.gather(bounds, low)
        left, total = tf.gather(bounds, middle) - start, tf.gather(bounds, high) - start
        before = positions * left // total
        goes_left = (positions + 1) * left >= (before + 1) * total
        return (
            tf.where(goes_left, before, positions - before),
            tf.where(goes_left, low, middle),
            tf.where(goes_left, middle, high),
        )

    if most_groups > 1:
        depth = (most_groups - 1).bit_length()
        state = (positions, low, high)
        positions, low, _ = tf.while_loop(lambda *_: True, halve, state, maximum_iterations=depth)
    return low, positions


def draw(
    mix: Mix, randomness: Randomness, epoch: tf.Tensor, positions: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """For consecutive `positions` of an epoch: their index entries' numbers, and their phases.

    A phase, from 0 to 1, is how far a row lies along the stretch of storage that its class covers
    here. Copies of one row have neighbouring phases.
    """
    classes = len(mix.counts)
    quotas, drawn_before = _quotas_at(mix, epoch)
    zeros = tf.zeros_like(positions)
    bounds = tf.cumsum(tf.pad(quotas, [[1, 0]]))
    chosen, rank = interleave(positions, bounds, zeros, zeros + classes, classes)

    rows = tf.gather(mix.counts, chosen)
    # An unbalanced epoch uses every row wherever it starts, so each starts somewhere else.
    starts = drawn_before + randomness.integers(0, 0 if mix.features else epoch, classes)
    turn = (tf.gather(starts, chosen) + rank) % rows
    run, rank_in_run = interleave(
        turn,
        tf.constant(ragged.offsets_of(mix.run_counts)),
        tf.gather(mix.first_runs, chosen),
        tf.gather(mix.first_runs, chosen + 1),
        int(np.diff(mix.first_runs).max()),
    )

    nth = rank - tf.gather(tf.math.unsorted_segment_min(rank, chosen, classes), chosen)
    draws = tf.gather(tf.math.unsorted_segment_sum(zeros + 1, chosen, classes), chosen)
    row, copy = nth % rows, nth // rows
    ahead = row * (draws // rows) + tf.minimum(row, draws % rows) + copy
    return tf.gather(mix.run_starts, run) + rank_in_run, (2 * ahead + 1) / (2 * draws)


def _quotas_at(mix: Mix, epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each class's draws in this epoch, and in all before it."""
    totals = np.concatenate([np.zeros_like(mix.quotas[:1]), np.cumsum(mix.quotas, axis=0)])
    cycle = len(mix.quotas) - mix.ramp_epochs
    cycles = tf.maximum(epoch - mix.ramp_epochs, 0) // cycle
    row = epoch - cycles * cycle
    before, after = tf.unstack(tf.gather(totals, [row, row + 1]), 2)
    return after - before, before + cycles * (totals[-1] - totals[mix.ramp_epochs])
