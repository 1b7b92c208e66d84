"""A feed's batches, on the replicas."""

from typing import Any

import tensorflow as tf

from tfpipe.backends.feed import Feed
from tfpipe.loader.batching import Shape
from tfpipe.loader.stream import with_static_shape
from tfpipe.loader.windows import Host


def distribute(feed: Feed, strategy: tf.distribute.Strategy, start_step: int) -> Any:
    return iter(
        strategy.distribute_datasets_from_function(
            lambda context: feed.dataset(Host.of(context), start_step)
        )
    )


def make_static(batch: Any, shape: Shape | None, strategy: tf.distribute.Strategy) -> Any:
    """Before `strategy.run`: a TPU pads, at a cost, whatever dimension it finds unknown."""
    if shape is None:
        return batch
    local = strategy.experimental_local_results(batch)
    return strategy.experimental_distribute_values_from_function(
        lambda context: with_static_shape(local[context.replica_id_in_sync_group], *shape)
    )
