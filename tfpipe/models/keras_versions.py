"""A Keras file from a newer Keras, which lists options that this one would refuse."""

import inspect
import json
import os
import re
import shutil
import zipfile
from typing import Any

import keras

_CONFIG = "config.json"
_MODULES = {"keras.layers": keras.layers, "keras.initializers": keras.initializers}


def newer_writer(path: str) -> str | None:
    """The version that saved it, if that is newer."""
    if not zipfile.is_zipfile(path):  # Keras will say what is wrong with it.
        return None
    with zipfile.ZipFile(path) as archive:
        version = json.loads(archive.read("metadata.json"))["keras_version"]
    theirs, ours = ([*map(int, re.findall(r"\d+", v)[:2])] for v in (version, keras.__version__))
    return version if theirs > ours else None


def without_new_options(path: str, folder: str) -> str:
    """A copy in `folder`. Only options that are switched off go, so the model is the same."""
    copy = os.path.join(folder, os.path.basename(path))
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        target.writestr(_CONFIG, json.dumps(json.loads(source.read(_CONFIG), object_hook=_pruned)))
        for name in set(source.namelist()) - {_CONFIG}:
            with source.open(name) as given, target.open(name, "w", force_zip64=True) as written:
                shutil.copyfileobj(given, written)
    return copy


def _pruned(entry: dict[str, Any]) -> dict[str, Any]:
    cls: Any = getattr(_MODULES.get(str(entry.get("module"))), str(entry.get("class_name")), None)
    if not hasattr(cls, "__mro__"):
        return entry
    known = {name for base in cls.__mro__ for name in inspect.signature(base.__init__).parameters}
    config = entry["config"]
    off = [
        key
        for key, value in config.items()
        if key not in known and (value is None or value is False)
    ]
    # `renorm_momentum` goes with `renorm`.
    kept = [key for key in config if key in known or not key.startswith(tuple(off))]
    return entry | {"config": {key: config[key] for key in kept}}
