"""A checkpoint for transformers' `AutoModelForSequenceClassification`."""

import json
from pathlib import Path
from typing import Any

from tfpipe.features.text import Text
from tfpipe.models.text.checkpoint import MEAN_POOLED
from tfpipe.models.text.families import FAMILIES
from tfpipe.plumbing import folders, hub, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.runs.run import MODEL, Run
from tfpipe.tokenizer.bundle import FACTS, read_bundle


def write(run: Run, folder: str) -> None:
    with folders.readable(run.path(MODEL)) as model:
        if not hub.at_hand(model, hub.CONFIG) or len(run.inputs) > 1:
            raise UserError(
                "Only text models have a transformers form, and only if they read nothing else. "
                "Use --format keras."
            )
        folders.copy_folder(model, folder)
    if (described := hub.config_of(folder)).get("tfpipe_pooling") == "mean":
        _add_mean_pooling(described, folder)
    if isinstance(feature := run.inputs[0], Text):
        write_tokenizer(run, feature, folder)


def write_tokenizer(run: Run, feature: Text, folder: str) -> None:
    """Set to cut texts as training did."""
    bundle = read_bundle(run.path(feature.stored_in or ""))
    side = "left" if feature.truncate == "tail" else "right"
    cut = {"direction": side.title(), "max_length": feature.max_length, "strategy": "LongestFirst"}
    changes: dict[str, dict] = {
        "tokenizer_config.json": {"model_max_length": feature.max_length, "truncation_side": side},
        "tokenizer.json": {"truncation": cut | {"stride": 0}, "padding": None},
    }
    for name in bundle.keys() - {FACTS}:
        content = bundle[name]
        if name in changes:
            content = storage.to_json(json.loads(content) | changes[name])
        folders.write(storage.join(folder, name), content)


def _add_mean_pooling(config: dict[str, Any], folder: str) -> None:
    """Under a type of its own, so that transformers refuses it rather than read the first token."""
    family = FAMILIES[config["model_type"]]
    (pooler,), (classifier,) = (family.modules_of(n, "dense") for n in ("pooler", "classifier"))
    config |= {
        "mean_pooled_head": [pooler, family.architecture(config).head_activation, classifier],
        "model_type": MEAN_POOLED + config["model_type"],
        "architectures": ["MeanPooledClassifier"],
        "auto_map": {
            "AutoConfig": "mean_pooled.MeanPooledConfig",
            "AutoModelForSequenceClassification": "mean_pooled.MeanPooledClassifier",
        },
    }
    folders.write(storage.join(folder, hub.CONFIG), storage.to_json(config))
    code = Path(__file__).with_name("mean_pooled.py")
    folders.write(
        storage.join(folder, code.name), code.read_text().replace("Bert", family.title).encode()
    )
