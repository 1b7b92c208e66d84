"""The text encoder as a kind of model."""

import dataclasses
from typing import Any, Self

import numpy as np
from keras import ops

from tfpipe.backends.kernels import Kernels
from tfpipe.features.base import Feature
from tfpipe.models.network import Network, Request, TokenUsage, only_input
from tfpipe.models.text import checkpoint
from tfpipe.models.text.architecture import Architecture
from tfpipe.models.text.encoder import TextClassifier
from tfpipe.models.text.families import FAMILIES
from tfpipe.plumbing import hub
from tfpipe.plumbing.errors import UserError
from tfpipe.recipe import Recipe
from tfpipe.tasks.base import Head, along_outputs


class TextNetwork(Network):
    """It holds only the word embeddings that the data uses.

    The other rows get no gradient and no decay, so leaving them out changes no result. It spares
    a multilingual model most of its optimizer's time and memory.
    """

    kind = "text"
    learns_in_an_epoch = True

    @classmethod
    def claims(cls, source: str) -> bool:
        return bool(checkpoint.family_of(hub.config_of(source)))

    @classmethod
    def choose_inputs(cls, source: str, features: list[Feature], are_named: bool) -> list[Feature]:
        fitting = [each for each in features if each.has_length]
        return only_input(source, "text", fitting, features if are_named else [])

    @classmethod
    def create(cls, source: str, request: Request) -> Self:
        usage = request.token_usage(request.inputs[0].name)
        return cls(
            source, request.heads, usage, request.pooling, request.seed, request.has_other_heads
        )

    @classmethod
    def open(cls, folder: str, request: Request) -> Self:
        return cls.create(folder, request)

    def __init__(
        self,
        source: str,
        heads: list[Head],
        usage: TokenUsage | None = None,
        pooling: str | None = None,
        seed: int = 0,
        renews_head: bool = False,
    ) -> None:
        config = hub.config_of(source)
        config["model_type"] = config["model_type"].removeprefix(checkpoint.MEAN_POOLED)
        self._family = family = FAMILIES[config["model_type"]]
        self._config = (
            config | _labels_of(heads) | (family.pooling_config(pooling) if pooling else {})
        )
        scale, offset = (along_outputs(heads, name) for name in ("scale", "offset"))
        architecture = checkpoint.architecture_of(self._config, len(scale))
        if (scale != 1).any() or offset.any():
            units = {"scale": tuple(scale.tolist()), "offset": tuple(offset.tolist())}
            architecture = dataclasses.replace(architecture, **units)  # type: ignore[arg-type]
        weights = checkpoint.read_weights(source, family)
        head = [f"{family.modules['classifier/dense']}.{role}" for role in ("weight", "bias")]
        is_alike = config.get("id2label") == self._config["id2label"]
        keeps_head = head[0] in weights and is_alike and not renews_head
        if not keeps_head:
            weights = {name: values for name, values in weights.items() if name not in head}

        self._table = weights[checkpoint.word_table_name(family)]
        self._kept = np.arange(len(self._table))
        if usage:
            _check(usage, architecture)
            # Ids up to RoBERTa's padding keep their numbers, since positions depend on it.
            self._kept = np.union1d(usage.ids, range((architecture.position_pad_id or 0) + 1))
        weights[checkpoint.word_table_name(family)] = self._table[self._kept]
        architecture = dataclasses.replace(architecture, vocabulary_size=len(self._kept))
        model = TextClassifier(dataclasses.asdict(architecture))
        checkpoint.assign(model, family, weights, seed, [len(head.names) for head in heads])
        if not keeps_head:
            model.classifier.w["dense_bias"].assign(along_outputs(heads, "bias"))
        super().__init__(model, new_weights=() if keeps_head else model.classifier.weights)
        # 1e-4 suits MiniLM, and this gives the usual 2.5e-5 and 1.4e-5 for base and large models.
        self.default_learning_rate = min(5e-4, 1e-4 * (384 / architecture.width) ** 2)

    def model_input(self, features: dict[str, Any]) -> Any:
        (inputs,) = features.values()
        if len(self._kept) == len(self._table):
            return inputs
        rows = np.zeros(len(self._table), np.int32)
        rows[self._kept] = np.arange(len(self._kept))
        return inputs | {"input_ids": ops.take(rows, inputs["input_ids"], axis=0)}

    def configure(self, precision: str, kernels: Kernels) -> None:
        super().configure(precision, kernels)
        self.model.kernels = kernels
        # In bfloat16, a thousand rows would share a hundred predictions.
        self.model.pooler.dtype_policy = self.model.classifier.dtype_policy = "float32"

    def outputs_and_embeddings(self, features: dict[str, Any]) -> tuple[Any, Any]:
        return self.model.outputs_and_embeddings(self.model_input(features))

    def hold_weights(self) -> None:
        for part in self.model.parts():
            part.hold()

    def bytes_per_token(self, width: int) -> int:
        a = self.model.architecture
        size = 4 if self.model.blocks[0].compute_dtype == "float32" else 2
        # About twice the least that could be kept, as the `ceiling` benchmark finds of XLA.
        inner, pairs = a.inner_width * (1 + a.is_gated), a.heads * width
        block = size * (16 * a.width + 4 * inner + 4 * pairs)
        kept = size * a.width if self.model.recompute else block
        return a.depth * kept + 2 * block

    def tune(self, recipe: Recipe) -> None:
        model = self.model
        model.recompute = recipe.gradient_checkpointing
        if recipe.freeze_layers is not None:
            below = [part for name, part in model.further.items() if name != "last"]
            for part in (model.embeddings, *below, *model.blocks[: recipe.freeze_layers]):
                part.trainable = False
        if recipe.dropout is not None:
            rates = dict.fromkeys(("dropout", "attention_dropout", "head_dropout"), recipe.dropout)
            model.architecture = dataclasses.replace(model.architecture, **rates)

    def save(self, folder: str) -> None:
        weights = checkpoint.extract(self.model, self._family)
        name, table = checkpoint.word_table_name(self._family), self._table.astype(np.float32)
        table[self._kept] = weights[name]
        checkpoint.write_checkpoint(folder, self._config, weights | {name: table})


def _labels_of(heads: list[Head]) -> dict[str, Any]:
    """transformers has no problem type for several heads."""
    names = [
        f"{number}:{name}" if len(heads) > 1 else name
        for number, head in enumerate(heads)
        for name in head.names
    ]
    return {
        "id2label": {str(number): name for number, name in enumerate(names)},
        "label2id": {name: number for number, name in enumerate(names)},
        "problem_type": heads[0].problem if len(heads) == 1 else None,
    }


def _check(usage: TokenUsage, architecture: Architecture) -> None:
    """A TPU would not complain of a lookup past the end of a table."""
    if usage.ids.max() >= architecture.vocabulary_size:
        raise UserError(
            f"The shards hold token ids outside the model's {architecture.vocabulary_size:,}. "
            "Convert them with this model's tokenizer."
        )
    if usage.longest > (limit := architecture.longest_input):
        raise UserError(
            f"Rows have up to {usage.longest} tokens, but the model takes {limit}. "
            f"Set `max_length: {limit}` in the spec and convert again."
        )
