"""Which row each position of an epoch holds: the resampling, decided without reading a record.

Positions are dealt to classes in proportion to their quotas. A class's draws go round its rows
in storage order and carry on in the next epoch, so its rows take turns; the rows that an epoch
does not reach are the rejected ones. Within an epoch a class's draws come in blocks, in a shuffled
order, so a window is a few long reads. All is a closed formula, so any window can be planned alone.
"""

import functools
import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfpipe.loader.balance import Mix
from tfpipe.loader.graphs import take
from tfpipe.plumbing import ragged

# A loop takes as long to trace as this many copies of its body.
_LEVELS_UNROLLED = 3


@dataclass(frozen=True)
class Randomness:
    """Stateless, so that every host draws the same. Without `shuffle` every draw is zero."""

    seed: int
    shuffle: bool

    def integers(self, purpose: int, number: tf.Tensor | int, count: tf.Tensor | int) -> tf.Tensor:
        if not self.shuffle:
            return tf.zeros([count], tf.int64)
        key = tf.stack([tf.constant(self.key(purpose), tf.int64), tf.cast(number, tf.int64)])
        low, high = (tf.constant(each, tf.int64) for each in (0, 2**31))
        # The numbers of `tf.random.stateless_uniform`, which takes fifty nodes for them.
        return tf.raw_ops.StatelessRandomUniformInt(
            shape=[count], seed=key, minval=low, maxval=high
        )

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
        start = take(bounds, low)
        left, total = take(bounds, middle) - start, take(bounds, high) - start
        before = positions * left // total
        goes_left = (positions + 1) * left >= (before + 1) * total
        return (
            tf.where(goes_left, before, positions - before),
            tf.where(goes_left, low, middle),
            tf.where(goes_left, middle, high),
        )

    state, depth = (positions, low, high), (most_groups - 1).bit_length()
    if depth > _LEVELS_UNROLLED:
        state = tf.while_loop(lambda *_: True, halve, state, maximum_iterations=depth)
    else:
        for _ in range(depth):
            state = halve(*state)
    return state[1], state[0]


def shuffle_blocks(
    places: tf.Tensor, rows: tf.Tensor, block_rows: int, stride_key: tf.Tensor, first: tf.Tensor
) -> tf.Tensor:
    """A permutation of `range(rows)` that keeps blocks whole, and leaves what is over at the end.

    Of n blocks, the k-th comes from `(first + k * prime) % n`. With 7 rows in blocks of 2, a first
    of 1 and a prime of 5, they are 2 3, 0 1, 4 5, 6.
    """
    blocks, block = rows // block_rows, places // block_rows
    stride = take(_primes(), stride_key % len(_primes()))
    moved = (first + block * stride) % tf.maximum(blocks, 1)
    return tf.where(block < blocks, places + (moved - block) * block_rows, places)


@functools.cache
def _primes() -> np.ndarray:
    """Above any number of blocks, so that stepping by one of them reaches every block."""
    start, is_prime = 2**31, np.ones(1 << 13, bool)
    small = np.ones(math.isqrt(start + len(is_prime)) + 1, bool)
    for factor in range(2, math.isqrt(len(small)) + 1):
        small[factor * factor :: factor] = False
    for factor in np.flatnonzero(small)[2:].tolist():
        is_prime[-start % factor :: factor] = False
    return start + np.flatnonzero(is_prime)


def draw(
    mix: Mix, randomness: Randomness, epoch: tf.Tensor, positions: tf.Tensor, block_rows: int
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

    rows = take(mix.counts, chosen)
    # An unbalanced epoch uses every row wherever it starts, so each starts somewhere else.
    starts = drawn_before + randomness.integers(0, 0 if mix.features else epoch, classes)
    in_lap = rank % rows
    if randomness.shuffle and mix.counts.max() >= 2 * block_rows:
        lap_rows = tf.minimum(rows, take(quotas, chosen) - rank + in_lap)
        keys = tf.unstack(
            take(tf.reshape(randomness.integers(5, epoch, 2 * classes), [-1, 2]), chosen), axis=1
        )
        in_lap = shuffle_blocks(in_lap, lap_rows, block_rows, *keys)
    turn = (take(starts, chosen) + in_lap) % rows
    run, rank_in_run = interleave(
        turn,
        tf.constant(ragged.offsets_of(mix.run_counts)),
        take(mix.first_runs, chosen),
        take(mix.first_runs, chosen + 1),
        int(np.diff(mix.first_runs).max()),
    )

    nth = rank - take(tf.math.unsorted_segment_min(rank, chosen, classes), chosen)
    draws = take(tf.math.unsorted_segment_sum(zeros + 1, chosen, classes), chosen)
    row, copy = nth % rows, nth // rows
    ahead = row * (draws // rows) + tf.minimum(row, draws % rows) + copy
    return take(mix.run_starts, run) + rank_in_run, (2 * ahead + 1) / (2 * draws)


def _quotas_at(mix: Mix, epoch: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Each class's draws in this epoch, and in all before it."""
    totals = np.concatenate([np.zeros_like(mix.quotas[:1]), np.cumsum(mix.quotas, axis=0)])
    cycle = len(mix.quotas) - mix.moving_epochs
    cycles = tf.maximum(epoch - mix.moving_epochs, 0) // cycle
    row = epoch - cycles * cycle
    before, after = tf.unstack(take(totals, [row, row + 1]), 2)
    return after - before, before + cycles * (totals[-1] - totals[mix.moving_epochs])
