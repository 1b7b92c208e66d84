"""Save and restore all variables and the loop's progress.

`latest.json` is replaced only after the variables that it names are whole, so a kill at any
moment leaves a checkpoint that loads.
"""

import json
from typing import Any

import tensorflow as tf

from tfpipe import storage
from tfpipe.errors import UserError
from tfpipe.loader.reading import read_file
from tfpipe.trainer import files

_LATEST = "latest.json"


def save(folder: str, variables: list[tf.Variable], name: str, progress: dict[str, Any]) -> None:
    """Reads this worker's copies only, so the chief can save without the others."""
    files.gfile.makedirs(folder)
    with tf.device("CPU:0"):
        tf.raw_ops.SaveV2(
            prefix=storage.join(folder, name),
            tensor_names=list(map(str, range(len(variables)))),
            shape_and_slices=[""] * len(variables),
            tensors=[variable.read_value() for variable in variables],
        )
    files.write(
        storage.join(folder, _LATEST), storage.to_json({"name": name, "progress": progress})
    )
    for other in files.gfile.listdir(folder):
        if other != _LATEST and not other.startswith(f"{name}."):
            files.gfile.remove(storage.join(folder, other))


def restore(folder: str, variables: list[tf.Variable]) -> dict[str, Any] | None:
    """The progress that was saved with them, or None if there is no checkpoint."""
    if not files.gfile.exists(storage.join(folder, _LATEST)):
        return None
    try:
        latest = json.loads(read_file(storage.join(folder, _LATEST)))
        reader = tf.train.load_checkpoint(storage.join(folder, latest["name"]))
        for number, variable in enumerate(variables):
            variable.assign(reader.get_tensor(str(number)))
    except (tf.errors.OpError, ValueError, KeyError, RuntimeError, IndexError):
        raise UserError(
            f"The checkpoint in {folder} is damaged, or is another model's. "
            "Remove that folder to train from the start."
        ) from None
    return latest["progress"]
