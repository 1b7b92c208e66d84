"""Balance and buckets for any dataset, on tf.data's own operators."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfpipe.loader.graphs import on_the_cpu
from tfpipe.loader.stages import untuned
from tfpipe.plumbing import limits
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, check_range

Key = str | int | Callable[..., tf.Tensor]


def _getter(key: Key) -> Callable[[Any], tf.Tensor]:
    if not callable(key):
        return lambda element: element[key]
    # As in `Dataset.map`, a plain tuple arrives as separate arguments.
    return lambda element: key(*element) if type(element) is tuple else key(element)


def _whole(arguments: tuple) -> Any:
    return arguments[0] if len(arguments) == 1 else arguments


@checked
@on_the_cpu
def rebalance(
    dataset: tf.data.Dataset,
    key: Key,
    shares: Sequence[float] | None = None,
    *,
    counts: Sequence[float] | None = None,
    shuffle_rows: int = 10_000,
    seed: int = 0,
) -> tf.data.Dataset:
    """An endless stream of `dataset`'s elements with classes at `shares` (default: even).

    Args:
        dataset: Single examples.
        key: A function of an element, or a key into it, that gives its class number from 0.
        shares: A weight for each class.
        counts: How common each class is. If not given, one pass over `dataset` counts them.
        shuffle_rows: The size of the shuffle buffer that comes first.
    """
    check_range(1, 2**31, shuffle_rows=shuffle_rows)
    get, seed = _getter(key), int(seed) % 2**62

    def class_of(*element: Any) -> tf.Tensor:
        return tf.reshape(tf.cast(get(_whole(element)), tf.int32), [])

    natural = np.array(counts, float) if counts is not None else _count(dataset.map(class_of))
    if not (natural.min(initial=0) >= 0 and natural.sum() < np.inf):
        raise UserError("`counts` must be 0 or more.")
    target = np.ones(len(natural)) if shares is None else np.array(shares, float)
    if len(target) < len(natural):
        raise UserError(f"`shares` lists {len(target)} classes, but there are {len(natural)}.")
    natural = np.pad(natural, (0, len(target) - len(natural)))
    target = np.where(natural > 0, target, 0)
    if not (0 < target.sum() < np.inf and target.min() >= 0):
        raise UserError("`shares` must be 0 or more, and above 0 for some class that has rows.")

    if counts is None:
        shuffle_rows = min(shuffle_rows, int(natural.sum()))
    rates = target / np.maximum(natural, 1e-300)
    # A class that `counts` leaves out is never wanted.
    accepted = tf.constant(np.append(rates / rates.max(), 0) * 2**32, tf.float64)

    def is_accepted(draw: tf.Tensor, element: Any) -> tf.Tensor:
        number = tf.minimum(class_of(element), len(rates))
        return tf.cast(draw % 2**32, tf.float64) < accepted[number]

    # tf.data's own shuffling and `rejection_resample` keep their random state between iterators,
    # so two views of them differ. Here every iterator starts from the seed.
    rows = dataset.repeat().shuffle(shuffle_rows, seed, reshuffle_each_iteration=False)
    drawn = tf.data.Dataset.zip(tf.data.Dataset.random(seed + 1), rows)
    return drawn.filter(is_accepted).map(lambda _, element: element)


def _count(classes: tf.data.Dataset) -> np.ndarray:
    if classes.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise UserError("An endless dataset cannot be counted. Give `counts`, or do not repeat it.")
    counts: np.ndarray = np.zeros(0)
    for batch in untuned(classes.batch(4096)).as_numpy_iterator():
        if batch.min() < 0:
            raise UserError(f"Class numbers start at 0, but `key` gave {batch.min()}.")
        found = np.bincount(batch, minlength=len(counts))
        counts = found + np.pad(counts, (0, len(found) - len(counts)))
    return counts


@checked
@on_the_cpu
def bucket(
    dataset: tf.data.Dataset,
    length: Key,
    widths: Sequence[int],
    batch_size: int,
    *,
    padding_values: Any = None,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Batches of elements of like length, each padded to exactly one of `widths`.

    Args:
        length: A function of an element that gives its length, or the key of its sequence.
        padding_values: As for `Dataset.padded_batch`.
        drop_remainder: Drops each bucket's last, short batch, so that the batch size is static.
    """
    check_range(1, limits.BATCH_ROWS, batch_size=batch_size)
    for width in widths if len(widths) else [0]:
        check_range(1, limits.ROW_VALUES, widths=width)
    widths, get = sorted(set(widths)), _getter(length)

    def length_of(*element: Any) -> tf.Tensor:
        value = get(_whole(element))
        found = tf.cast(value, tf.int32) if value.shape.rank == 0 else tf.shape(value)[0]
        tf.debugging.assert_less_equal(found, widths[-1], "An element is longer than all `widths`.")
        return found

    # The operator pads to one less than each boundary.
    return dataset.bucket_by_sequence_length(
        length_of,
        [width + 1 for width in widths],
        [batch_size] * (len(widths) + 1),
        padding_values=padding_values,
        pad_to_bucket_boundary=True,
        drop_remainder=drop_remainder,
    )
