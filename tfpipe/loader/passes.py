"""A dataset whose next pass is the next epoch, once a pass has reached its end."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tfpipe.loader.stages import flat_mapped, mapped

_EPOCH, _SHORTEST, _GIVEN, _UNUSED = range(4)
_UNKNOWN = 2**62


def epoch_by_epoch(
    make_epoch: Callable[[tf.Tensor], tf.data.Dataset], first: int, length: int | None, passed: int
) -> tf.data.Dataset:
    """`length` is an epoch's number of elements, if fixed. The first epoch lacks `passed` of them.

    Keras never asks for more elements than it expects, so a pass ends with its last element. Where
    lengths vary, it expects those of an earlier pass, so the shortest pass so far counts as whole.
    """
    with tf.init_scope():
        # Variables would be mirrored by a strategy's scope, and cannot be sent to a pod's workers.
        state = tf.lookup.experimental.MutableHashTable(tf.int64, tf.int64, 0, checkpoint=False)
        state.insert(_int64(_EPOCH, _SHORTEST), _int64(first, length or _UNKNOWN))

    def begin(_: tf.Tensor) -> tuple:
        return tf.reshape(state.lookup(_int64(_EPOCH, _EPOCH)), [2]), tf.constant([False, True])

    def elements_or_end(epoch: tf.Tensor, is_end: tf.Tensor) -> tf.data.Dataset:
        shortest, given = tf.unstack(state.lookup(_int64(_SHORTEST, _GIVEN)), 2)
        skipped = tf.cast(epoch == first, tf.int64) * passed
        is_measured = is_end & (skipped == 0) & (length is None)
        keys = tf.where([is_end, is_measured], _int64(_EPOCH, _SHORTEST), _UNUSED)
        state.insert(keys, _int64(epoch + 1, tf.minimum(shortest, given)))

        def count(number: tf.Tensor) -> tf.Tensor:
            key = tf.where(number >= shortest, tf.constant(_EPOCH, tf.int64), _UNUSED)
            state.insert(_int64(key, _GIVEN), _int64(epoch + 1, number))
            return number

        # A call for every element would cost a third of the speed, so it is spared if it can be.
        counted_from = tf.maximum(tf.cast(length or 0, tf.int64), skipped + 1)
        numbers = tf.data.Dataset.range(skipped + 1, counted_from).concatenate(
            mapped(tf.data.Dataset.range(counted_from, _UNKNOWN), count)
        )
        elements = make_epoch(epoch).take(tf.cast(is_end, tf.int64) - 1)
        return mapped(tf.data.Dataset.zip(elements, numbers), lambda element, _: element)

    options = tf.data.Options()
    # The epoch is read as the iterator is made, before any view beside it can reach the end.
    options.experimental_warm_start = True
    # And nothing may run ahead of the reader, or a peek at small data would end the pass.
    options.experimental_optimization.inject_prefetch = False
    begun = mapped(tf.data.Dataset.range(1), begin).prefetch(1).unbatch()
    return flat_mapped(begun, elements_or_end).with_options(options)


def _int64(*values: Any) -> tf.Tensor:
    return tf.convert_to_tensor(values, tf.int64)
