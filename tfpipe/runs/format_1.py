"""What runs of format 1 stored differently."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tfpipe.plumbing.scratch import scratch_folder


def config_of(config: dict[str, Any], has_crop: bool) -> dict[str, Any]:
    """It named crop by default, also where that did nothing."""
    augment = [each for each in config["augment"] if each != "crop" or has_crop]
    return config | {"augment": augment or ["none"], "target_weights": [1.0]}


def has_checkpoint(prefix: str) -> bool:
    return os.path.exists(f"{prefix}.index")


@contextmanager
def open_checkpoint(prefix: str, names: Sequence[str]) -> Iterator[Callable[[str], Any]]:
    """It is TensorFlow's, with the tensors numbered in the order of the state's `names`."""
    import tensorflow as tf

    numbers = {name: str(number) for number, name in enumerate(names)}
    # TensorFlow takes a checkpoint's path for a pattern, so it gets a plain one.
    with scratch_folder(None) as plain:
        for suffix in (".index", ".data-00000-of-00001"):
            os.stat(prefix + suffix)
            os.symlink(prefix + suffix, os.path.join(plain, f"state{suffix}"))
        try:
            reader = tf.train.load_checkpoint(os.path.join(plain, "state"))
            yield (
                lambda name: (
                    np.asarray(reader.get_tensor(numbers[name]))
                    if reader.has_tensor(numbers[name])
                    else None
                )
            )
        except tf.errors.DataLossError as error:
            raise ValueError(error.message) from None
