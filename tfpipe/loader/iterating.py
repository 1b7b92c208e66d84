"""A dataset that a Python loop reads in a third of the usual time an element.

TensorFlow's iterator works out anew for each element how its tensors are nested.
"""

import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.data.ops.iterator_ops import OwnedIterator


class QuickToRead(tf.data.Dataset):
    """Of dense tensors in dicts and tuples."""

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset
        super().__init__(tf.data.experimental.to_variant(dataset))

    def _inputs(self) -> list[tf.data.Dataset]:
        return [self._dataset]

    @property
    def element_spec(self) -> Any:
        return self._dataset.element_spec

    def __iter__(self) -> Any:
        is_plain = tf.executing_eagerly() and tf.config.experimental.get_synchronous_execution()
        return _Iterator(self) if is_plain else super().__iter__()


class _Iterator(OwnedIterator):
    def __init__(self, dataset: tf.data.Dataset) -> None:
        super().__init__(dataset)
        specs = tf.nest.flatten(dataset.element_spec)
        self._pack = _packer(tf.nest.pack_sequence_as(dataset.element_spec, range(len(specs))))
        self._arguments = {
            "iterator": self._iterator_resource,
            "output_types": [each.dtype.as_datatype_enum for each in specs],
            "output_shapes": [each.shape.as_list() for each in specs],
        }

    def __next__(self) -> Any:
        if not tf.executing_eagerly():
            return super().__next__()
        try:
            return self._pack(tf.raw_ops.IteratorGetNext(**self._arguments))
        except tf.errors.OutOfRangeError:
            raise StopIteration from None


def _packer(places: Any) -> Callable[[list], Any]:
    """A function that puts a list's items in these places, as in `{"a": 0, "b": (1, 2)}`."""
    if isinstance(places, int):
        return operator.itemgetter(places)
    if isinstance(places, tuple):
        parts = list(map(_packer, places))
        return lambda items: tuple([part(items) for part in parts])
    named = {name: _packer(each) for name, each in places.items()}
    return lambda items: {name: part(items) for name, part in named.items()}
