"""transformers' checkpoints, to and from `TextClassifier`."""

import json
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import safetensors.numpy

from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.encoder import TextClassifier
from tfpipe.models.text.families import FAMILIES, Family
from tfpipe.models.text.layers import ACTIVATIONS
from tfpipe.plumbing import hub
from tfpipe.plumbing.errors import UserError, check_choice

Weights = dict[str, np.ndarray]

MEAN_POOLED = "mean-pooled-"
"""An export's `model_type` starts so if transformers' own class would read it wrongly."""


def family_of(config: dict[str, Any]) -> Family | None:
    return FAMILIES.get(str(config.get("model_type")).removeprefix(MEAN_POOLED))


def architecture_of(config: dict[str, Any], outputs: int) -> Architecture:
    try:
        a = FAMILIES[config["model_type"]].architecture(config)
    except KeyError as error:
        raise UserError(f"The model's {hub.CONFIG} lacks {error}.") from None
    for name in (a.activation, a.head_activation, *(a.convolution or ())[1:]):
        check_choice("activation in the model's config:", name, ACTIVATIONS)
    return replace(a, outputs=outputs)


def _pairs(model: TextClassifier, family: Family) -> Iterator[tuple[Any, Any, list[str]]]:
    """Each variable, with the checkpoint's tensors that are stacked to make it."""
    for part in model.parts():
        for key, variable in part.w.items():
            layer, role = key.rsplit("_", 1)
            suffix = "bias" if role == "bias" else "weight"
            yield part, variable, [f"{n}.{suffix}" for n in family.modules_of(part.name, layer)]


def read_weights(model: str, family: Family) -> Weights:
    """Under the names of a sequence classifier, whatever class the checkpoint was saved from."""
    stored: Weights = {}
    for path in hub.weight_files(model):
        try:
            stored |= safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise UserError(f"{path} is damaged: {error}") from None
    root = "" if word_table_name(family) in stored else f"{family.root}."
    weights = {
        root + name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias"): values
        for name, values in stored.items()
    }
    if word_table_name(family) not in weights:
        raise UserError(f"The checkpoint lacks {word_table_name(family)!r}.")
    return weights


def word_table_name(family: Family) -> str:
    return f"{family.modules_of('embeddings', 'word')[0]}.weight"


def _units(model: TextClassifier, variable: Any) -> tuple[Any, Any]:
    """A checkpoint has no place for the outputs' scale and offset but in its last layer."""
    a = model.architecture
    if not (a.scale and any(variable is each for each in model.classifier.weights)):
        return None, None
    return np.array(a.scale), np.array(a.offset) * variable.name.endswith("bias")


def assign(
    model: TextClassifier, family: Family, weights: Weights, seed: int, head_widths: list[int]
) -> None:
    """Head weights that the checkpoint lacks start as transformers starts them."""
    random = np.random.default_rng(seed)
    for part, variable, names in _pairs(model, family):
        is_kernel, (scale, offset) = variable.name.endswith("kernel"), _units(model, variable)
        if names[0] in weights:
            values = np.concatenate([weights[name] for name in names], dtype=np.float32)
            values = values.T if is_kernel else values
            values = values if scale is None else (values - offset) / scale
        elif part is model.pooler or part is model.classifier:
            # Head by head, so that a further target leaves the first one's start alone.
            widths = variable.shape[-1:] if part is model.pooler else head_widths
            mean, spread = variable.name.endswith("scale"), 0.02 * is_kernel
            parts = [random.normal(mean, spread, (*variable.shape[:-1], n)) for n in widths]
            values = np.concatenate(parts, axis=-1)
        else:
            raise UserError(f"The checkpoint lacks {names[0]!r}, which its config calls for.")
        if values.shape != tuple(variable.shape):
            raise UserError(f"The checkpoint's {names[0]!r} does not have its config's shape.")
        variable.assign(values.astype(np.float32, copy=False))


def extract(model: TextClassifier, family: Family) -> Weights:
    weights: Weights = {}
    for _, variable, names in _pairs(model, family):
        values, (scale, offset) = variable.numpy(), _units(model, variable)
        values = values if scale is None else (values * scale + offset).astype(np.float32)
        values = values.T if variable.name.endswith("kernel") else values
        weights |= zip(names, map(np.ascontiguousarray, np.split(values, len(names))), strict=True)
    return weights


def write_checkpoint(folder: str, config: dict[str, Any], weights: Weights) -> None:
    title = FAMILIES[config["model_type"]].title
    dropped = ("_name_or_path", "auto_map", "torch_dtype", "num_labels", "_num_labels")
    config = {key: value for key, value in config.items() if key not in dropped}
    config |= {"architectures": [f"{title}ForSequenceClassification"], "dtype": "float32"}
    with open(os.path.join(folder, hub.CONFIG), "w", encoding="utf-8") as file:
        json.dump(config, file, indent=1)
    safetensors.numpy.save_file(weights, os.path.join(folder, hub.WEIGHTS), {"format": "pt"})
