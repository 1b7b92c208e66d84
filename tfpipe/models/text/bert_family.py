"""transformers' checkpoints of the BERT family, to and from `TextClassifier`."""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy

from tfpipe.models import hub
from tfpipe.models.text.encoder import ACTIVATIONS, Architecture, TextClassifier
from tfpipe.plumbing.errors import UserError, check_choice

Weights = dict[str, np.ndarray]

_BERT_BLOCK = {
    "qkv": "attention.self.query attention.self.key attention.self.value",
    "attended": "attention.output.dense",
    "attended_norm": "attention.output.LayerNorm",
    "inner": "intermediate.dense",
    "outer": "output.dense",
    "outer_norm": "output.LayerNorm",
}
_DISTILBERT_BLOCK = {
    "qkv": "attention.q_lin attention.k_lin attention.v_lin",
    "attended": "attention.out_lin",
    "attended_norm": "sa_layer_norm",
    "inner": "ffn.lin1",
    "outer": "ffn.lin2",
    "outer_norm": "output_layer_norm",
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "intermediate_size": "hidden_dim",
    "hidden_act": "activation",
    "hidden_dropout_prob": "dropout",
    "attention_probs_dropout_prob": "attention_dropout",
    "classifier_dropout": "seq_classif_dropout",
}


@dataclass(frozen=True)
class Family:
    title: str
    prefix: str
    pooler: str
    classifier: str


FAMILIES = {
    "bert": Family("Bert", "bert", "bert.pooler.dense", "classifier"),
    "roberta": Family("Roberta", "roberta", "classifier.dense", "classifier.out_proj"),
    "xlm-roberta": Family("XLMRoberta", "roberta", "classifier.dense", "classifier.out_proj"),
    "distilbert": Family("DistilBert", "distilbert", "pre_classifier", "classifier"),
}


def architecture_of(config: dict[str, Any], outputs: int) -> Architecture:
    prefix = FAMILIES[config["model_type"]].prefix
    is_distilled = prefix == "distilbert"
    if is_distilled:
        config = config | {
            key: config[own] for key, own in _DISTILBERT_KEYS.items() if own in config
        }
    if config.get("position_embedding_type", "absolute") != "absolute" or config.get("is_decoder"):
        raise UserError("Only encoders with absolute positions are supported.")
    check_choice("activation in the model's config:", config.get("hidden_act", "gelu"), ACTIVATIONS)
    dropout, head_dropout = config.get("hidden_dropout_prob", 0.1), config.get("classifier_dropout")
    return Architecture(
        vocabulary_size=config["vocab_size"],
        width=config["hidden_size"],
        depth=config["num_hidden_layers"],
        heads=config["num_attention_heads"],
        inner_width=config["intermediate_size"],
        positions=config["max_position_embeddings"],
        token_types=0 if is_distilled else config.get("type_vocab_size", 2),
        position_pad_id=config.get("pad_token_id", 1) if prefix == "roberta" else None,
        activation=config.get("hidden_act", "gelu"),
        epsilon=config.get("layer_norm_eps", 1e-12),
        dropout=dropout,
        attention_dropout=config.get("attention_probs_dropout_prob", 0.1),
        head_dropout=dropout if head_dropout is None else head_dropout,
        head_activation="relu" if is_distilled else "tanh",
        outputs=outputs,
        pooling=config.get("tfpipe_pooling", "first"),
    )


def _pairs(model: TextClassifier, family: Family) -> Iterator[tuple[Any, list[str]]]:
    """Each variable, with the checkpoint's tensors that are stacked to make it."""
    root = family.prefix
    is_distilled = root == "distilbert"
    layers = f"{root}.transformer.layer" if is_distilled else f"{root}.encoder.layer"
    modules = _DISTILBERT_BLOCK if is_distilled else _BERT_BLOCK
    tables = {"word": "word", "position": "position", "type": "token_type"}
    parts = [
        (
            model.embeddings,
            {key: [f"{root}.embeddings.{name}_embeddings"] for key, name in tables.items()}
            | {"norm": [f"{root}.embeddings.LayerNorm"]},
        ),
        *(
            (
                block,
                {key: [f"{layers}.{n}.{m}" for m in each.split()] for key, each in modules.items()},
            )
            for n, block in enumerate(model.blocks)
        ),
        (model.pooler, {"dense": [family.pooler]}),
        (model.classifier, {"dense": [family.classifier]}),
    ]
    for part, names in parts:
        for key, variable in part.w.items():
            module, role = key.rsplit("_", 1)
            yield variable, [f"{n}.{'bias' if role == 'bias' else 'weight'}" for n in names[module]]


def read_weights(model: str, family: Family) -> Weights:
    """Under the names of a sequence classifier, whatever class the checkpoint was saved from."""
    path = hub.need_file(model, hub.WEIGHTS)
    try:
        stored = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: {error}") from None
    weights = {}
    for name, values in stored.items():
        name = name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")
        if name.startswith(("embeddings.", "encoder.", "transformer.", "pooler.")):
            name = f"{family.prefix}.{name}"
        weights[name] = values
    return weights


def word_table_name(family: Family) -> str:
    return f"{family.prefix}.embeddings.word_embeddings.weight"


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
    for variable, names in _pairs(model, family):
        is_kernel, (scale, offset) = variable.name.endswith("kernel"), _units(model, variable)
        if names[0] in weights:
            values = np.concatenate([weights[name] for name in names], dtype=np.float32)
            values = values.T if is_kernel else values
            values = values if scale is None else (values - offset) / scale
        elif names[0].startswith((family.pooler, family.classifier)):
            # Head by head, so that a further target leaves the first one's start alone.
            widths = variable.shape[-1:] if names[0].startswith(family.pooler) else head_widths
            parts = [random.normal(0, 0.02 * is_kernel, (*variable.shape[:-1], n)) for n in widths]
            values = np.concatenate(parts, axis=-1)
        else:
            raise UserError(f"The checkpoint lacks {names[0]!r}, which its config calls for.")
        if values.shape != tuple(variable.shape):
            raise UserError(f"The checkpoint's {names[0]!r} does not have its config's shape.")
        variable.assign(values.astype(np.float32, copy=False))


def extract(model: TextClassifier, family: Family) -> Weights:
    weights: Weights = {}
    for variable, names in _pairs(model, family):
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
