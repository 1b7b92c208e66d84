"""The sequence of global batches, the same on every host, from the index alone."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tfpipe.loader import batching, drawing, reading
from tfpipe.loader.balance import Mix
from tfpipe.loader.batching import Shape
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.graphs import take
from tfpipe.loader.stages import mapped, untuned
from tfpipe.plumbing import limits
from tfpipe.plumbing.errors import UserError, check_range
from tfpipe.shards import index, lengths
from tfpipe.shards.manifest import Split

BLOCK_BYTES = 6 << 20
"""A stretch that is read in one go. Longer ones would mix worse than a shuffle buffer of 2,000."""

Buckets = str | int | Sequence[int] | None


def choose_shapes(
    split: Split, buckets: Buckets, batch_size: int | None, batch_tokens: int | None, replicas: int
) -> list[Shape]:
    longest = max(split.lengths[-1], 1)
    if isinstance(buckets, str) and buckets == "auto":
        widths = lengths.choose_widths(split)
    elif buckets is None or isinstance(buckets, int | np.integer):
        check_range(1, limits.BATCH_ROWS, buckets=buckets and int(buckets))
        widths = lengths.choose_widths(split, int(buckets or 1))
    elif isinstance(buckets, str) or not len(buckets) or min(buckets) < 1:
        raise UserError(f"`buckets` is 'auto', a count or a list of widths, not {buckets!r}.")
    else:
        widths = sorted(set(map(int, buckets)))
        check_range(1, limits.ROW_VALUES, buckets=widths[-1])
        if widths[-1] < longest:
            raise UserError(
                f"The widest of `buckets` is {widths[-1]}, but rows have up to {longest} tokens. "
                f"Add {longest}, or convert again with a lower `max_length`."
            )
    if batch_tokens is not None:
        return [Shape(max(1, batch_tokens // w // replicas) * replicas, w) for w in widths]
    assert batch_size is not None
    if batch_size % replicas:
        raise UserError(
            f"The batch size {batch_size} is global, so it must be a multiple of the number of "
            f"replicas, {replicas}."
        )
    return [Shape(batch_size, width) for width in widths]


def choose_window(split: Split, shapes: list[Shape], mix: Mix, gzip: bool) -> tuple[int, int]:
    """The most rows in a window, and the rows in a block."""
    rows = min(index.WINDOW_ROWS, split.rows_in(index.WINDOW_BYTES))
    if shapes[0].rows != shapes[-1].rows:  # Such a window ends with a batch that is not full.
        rows = max(rows, min(index.WINDOW_ROWS, 8 * shapes[0].rows))
    # Every read of a gzipped shard inflates it from its start, so a window should be one read.
    if gzip:
        return rows, rows
    block_bytes = BLOCK_BYTES // min(2, len(mix.counts))  # Classes share the window.
    return rows, split.rows_in(block_bytes)


@dataclass(frozen=True)
class Plan:
    """Windows are numbered through all epochs."""

    index: reading.Index
    mix: Mix
    shapes: list[Shape]
    randomness: Randomness
    most_window_rows: int
    block_rows: int

    @functools.cached_property
    def batch_size(self) -> int | None:
        """None if it differs between buckets."""
        sizes = {shape.rows for shape in self.shapes}
        return sizes.pop() if len(sizes) == 1 else None

    @functools.cached_property
    def window_rows(self) -> int:
        """Whole batches, and about the same for all of an epoch's windows."""
        unit = self.batch_size or 1
        windows = -(-self.mix.rows // self.most_window_rows)
        return -(-self.mix.rows // (windows * unit)) * unit

    @property
    def windows_per_epoch(self) -> int:
        return -(-self.mix.rows // self.window_rows)

    @property
    def steps_per_epoch(self) -> int | None:
        return -(-self.mix.rows // self.batch_size) if self.batch_size else None

    def locate(self, step: int) -> tuple[int, int]:
        """The window that holds a step, and how many of its steps come first."""
        if self.batch_size and self.steps_per_epoch:
            epoch, step = divmod(step, self.steps_per_epoch)
            window, step = divmod(step, self.window_rows // self.batch_size)
            return epoch * self.windows_per_epoch + window, step
        if step > limits.EPOCHS * (self.mix.rows // self.shapes[-1].rows + self.windows_per_epoch):
            raise UserError(f"Step {step:,} is more than {limits.EPOCHS:,} epochs in.")
        for window, buckets in enumerate(self.buckets_by_window() if step else []):
            if step < len(buckets):
                return window, step
            step -= len(buckets)
        return 0, 0

    def buckets_by_window(self) -> Iterator[np.ndarray]:
        """The bucket of every step, for ever."""

        def buckets(window: tf.Tensor) -> tf.Tensor:
            groups = batching.make_groups(self._draw(window)[-1], self.shapes)
            return take(groups.buckets, batching.order_steps(groups, self.randomness, window)[1])

        return untuned(mapped(tf.data.Dataset.range(2**62), buckets, 2)).as_numpy_iterator()

    def window(self, window: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Index entries and draw numbers in step order; each step's bucket and real rows."""
        entries, draws, phase, bucket = self._draw(window)
        groups = batching.make_groups(bucket, self.shapes)
        order, buckets, rows = batching.arrange(bucket, phase, groups, self.randomness, window)
        return take(entries, order), take(draws, order), buckets, rows

    def _draw(self, window: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
        epoch, stretch = window // self.windows_per_epoch, window % self.windows_per_epoch
        start = stretch * self.window_rows
        positions = tf.range(start, tf.minimum(start + self.window_rows, self.mix.rows))
        numbers, phase = drawing.draw(self.mix, self.randomness, epoch, positions, self.block_rows)
        entries = self.index.read(numbers)
        bucket = batching.bucket_of(
            tf.cast(entries[:, index.COLUMNS.index("length")], tf.int64), self.shapes
        )
        return entries, epoch * self.mix.rows + positions, phase, bucket
