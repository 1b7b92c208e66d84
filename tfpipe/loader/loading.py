"""`tfpipe.load`: a user's options -> a stream, in the form asked for."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tfpipe.loader.augmenting import Augment
from tfpipe.loader.balance import Balance
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.graphs import on_the_cpu, plain
from tfpipe.loader.iterating import QuickToRead
from tfpipe.loader.opening import Shards
from tfpipe.loader.plan import Buckets
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import EXAMPLES_DECODED_TOGETHER, Epochs, open_stream
from tfpipe.loader.windows import Host
from tfpipe.plumbing import limits, storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, check_range


@checked
@on_the_cpu
def load(
    shards: storage.PathLike,
    split: str = "train",
    *,
    batch_size: int | None = None,
    batch_tokens: int | None = None,
    balance: str | Sequence[str] | Balance | None = None,
    buckets: Buckets = "auto",
    shuffle: bool = True,
    seed: int = 0,
    epochs: Epochs = "next",
    start_step: int = 0,
    features: str | Sequence[str] | None = None,
    supervised: tuple[str | Sequence[str], str] | None = None,
    fold: int | None = None,
    augment: Augment = None,
    input_context: tf.distribute.InputContext | None = None,
    host_index: int = 0,
    host_count: int = 1,
    pad_batches: bool = True,
) -> tf.data.Dataset:
    """A stream of batches that depends only on the shards, these options and the seed.

    docs/loader.md describes each argument.
    """
    if epochs == "next" and not shuffle:
        epochs = 1
    check_range(1, limits.BATCH_ROWS, batch_size=batch_size)
    check_range(1, limits.BATCH_TOKENS, batch_tokens=batch_tokens)
    check_range(0, limits.STEPS, epochs=None if epochs == "next" else epochs)
    check_range(0, 2**40, start_step=start_step)
    if batch_size and batch_tokens:
        raise UserError("Give `batch_size` or `batch_tokens`, not both.")
    if input_context and (host_index, host_count) != (0, 1):
        raise UserError("Give `input_context`, or `host_index` and `host_count`, not both.")
    host = Host.of(input_context) if input_context else Host(host_index, host_count)
    is_batched = bool(batch_size or batch_tokens)
    if not is_batched:
        host = Host(host.index, host.count)
        batch_size, buckets = EXAMPLES_DECODED_TOGETHER * host.count, None
    if supervised:
        inputs, target = supervised
        features = [*([inputs] if isinstance(inputs, str) else inputs), target]

    selection = Selection.of(Shards.open(shards), split, fold)
    stream = open_stream(
        selection,
        features=features,
        mix=selection.mix(balance if isinstance(balance, Balance | None) else Balance(balance)),
        buckets=buckets,
        batch_size=batch_size,
        batch_tokens=batch_tokens,
        replicas=host.count * host.replicas,
        randomness=Randomness(int(seed), shuffle),
        augment=augment,
    )
    if is_batched:
        dataset = stream.batches(host, epochs, start_step, pad_batches)
    else:
        dataset = stream.examples(host, epochs, start_step)
    if not supervised:
        return QuickToRead(dataset)

    @plain
    def as_triple(batch: dict[str, Any]) -> tuple:
        given = batch[inputs] if isinstance(inputs, str) else {name: batch[name] for name in inputs}
        return given, batch[target], batch["sample_weight"]

    return QuickToRead(dataset.map(as_triple))
