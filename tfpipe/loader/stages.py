"""`Dataset.map` and `flat_map` for the loader's own functions, which start in a third of the time.

tf.data would run its graph optimizer over each function whenever it opens one. That gains
nothing for these, which run once a window or are tiny.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

# On a CPU the first changes only this: tf.data runs the function as it was traced.
_AS_TRACED = {"experimental_ints_on_device": True, "_tf_data_function": True}


def mapped(dataset: tf.data.Dataset, function: Callable, at_once: int = 1) -> tf.data.Dataset:
    """For elements of dense tensors. Their order stays."""
    if at_once > 1:
        calls = tf.constant(at_once, tf.int64)
        return _apply(tf.raw_ops.ParallelMapDatasetV2, dataset, function, num_parallel_calls=calls)
    return _apply(tf.raw_ops.MapDataset, dataset, function, use_inter_op_parallelism=False)


def flat_mapped(dataset: tf.data.Dataset, function: Callable) -> tf.data.Dataset:
    return _apply(tf.raw_ops.FlatMapDataset, dataset, function)


def untuned(dataset: tf.data.Dataset) -> tf.data.Dataset:
    options = tf.data.Options()
    # Searching the graph for rewrites would take half a second, and find none that matters.
    options.experimental_optimization.apply_default_optimizations = False
    # TensorFlow can wait a minute for the tuner's thread when an iterator is freed.
    options.autotune.enabled = False
    return dataset.with_options(options)


def _apply(operator: Callable, dataset: Any, function: Callable, **more: Any) -> tf.data.Dataset:
    given, returned = dataset.element_spec, None

    def of_tensors(*tensors: tf.Tensor) -> list[tf.Tensor]:
        nonlocal returned
        element = tf.nest.pack_sequence_as(given, tensors)
        result = function(*element) if type(element) is tuple else function(element)
        if isinstance(result, tf.data.Dataset):
            returned = result.element_spec
            return [tf.data.experimental.to_variant(result)]
        returned = tf.nest.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), result)
        return tf.nest.flatten(result)

    traced = tf.function(
        of_tensors, autograph=False, experimental_attributes=_AS_TRACED
    ).get_concrete_function(*tf.nest.flatten(given))
    variant = operator(
        input_dataset=tf.data.experimental.to_variant(dataset),
        other_arguments=traced.captured_inputs,
        f=traced,
        output_types=[each.dtype for each in tf.nest.flatten(returned)],
        output_shapes=[each.shape for each in tf.nest.flatten(returned)],
        **more,
    )
    return tf.data.experimental.from_variant(variant, returned)
