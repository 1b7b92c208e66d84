"""A Keras model with what the trainer must know of it: its inputs, and how it is stored."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfpipe.errors import UserError
from tfpipe.models import bert_family, hub, keras_file
from tfpipe.models.encoder import Architecture, TextClassifier
from tfpipe.models.keras_file import all_layers

_POLICIES = {"float32": "float32", "bfloat16": "mixed_bfloat16", "float16": "mixed_float16"}


@dataclass(frozen=True)
class Task:
    classes: tuple[str, ...]
    is_multilabel: bool


@dataclass(frozen=True)
class TokenUsage:
    ids: np.ndarray
    longest: int

    def check(self, architecture: Architecture) -> None:
        """A TPU would not complain of a lookup past the end of a table."""
        if self.ids.max() >= architecture.vocabulary_size:
            raise UserError(
                f"The shards hold token ids outside the model's {architecture.vocabulary_size:,}. "
                "Convert them with this model's tokenizer."
            )
        if self.longest > (limit := architecture.longest_input):
            raise UserError(
                f"Rows have up to {self.longest} tokens, but the model takes {limit}. "
                f"Set `max_length: {limit}` in the spec and convert again."
            )


def layers_with_weights(model: keras.Model) -> list[keras.Layer]:
    """Those that `freeze_layers` counts."""
    return [layer for layer in all_layers(model) if layer._trainable_variables]


class Network:
    """Any Keras model from features to logits."""

    default_learning_rate = 1e-3

    def __init__(
        self,
        model: keras.Model,
        own_precision: Sequence[keras.Layer] = (),
        head: keras.Layer | None = None,
    ) -> None:
        """`own_precision` are the layers that were given a `dtype`, which they keep."""
        self.model, self._own_precision = model, list(own_precision)
        self._changes: list[tuple[Any, str, Any, Any]] = []
        """Layer or weight, attribute, and its value as built and in this run."""
        self.new_head = head.weights if head else []
        """The output layer's kernel and bias, if they have not been trained."""

    @property
    def takes_dict(self) -> bool:
        """Whether the model takes features by name, or else its one feature as it is."""
        return isinstance(self.model.input, dict)

    def prepare(self, features: dict[str, Any]) -> Any:
        """The model's input. This runs in the input pipeline, on the host."""
        return features if self.takes_dict else next(iter(features.values()))

    def configure(self, precision: str, has_static_shapes: bool) -> None:
        for layer in all_layers(self.model):
            if layer not in self._own_precision:
                self._change(layer, "dtype_policy", _POLICIES[precision])

    def tune(self, dropout: float | None, frozen: int | None, recompute: bool) -> None:
        if recompute:
            raise UserError("`gradient_checkpointing` works for the text encoder only.")
        for layer in layers_with_weights(self.model)[: frozen or 0]:
            for inner in [*layer.weights, *reversed(list(all_layers(layer)))]:
                self._change(inner, "trainable", False)
        for layer in all_layers(self.model):
            if isinstance(layer, keras.layers.BatchNormalization):
                self._change(layer, "synchronized", True)
            if dropout is not None and isinstance(layer, keras.layers.Dropout):
                self._change(layer, "rate", dropout)

    def _change(self, layer: Any, attribute: str, value: Any) -> None:
        self._changes.append((layer, attribute, getattr(layer, attribute), value))
        setattr(layer, attribute, value)

    def save(self, folder: str) -> None:
        """Into a local folder, without this run's changes: a later stage makes its own."""
        for layer, attribute, as_built, _ in reversed(self._changes):
            setattr(layer, attribute, as_built)
        try:
            keras_file.save(self.model, self._own_precision, folder)
        finally:
            for layer, attribute, _, value in self._changes:
                setattr(layer, attribute, value)


class TextNetwork(Network):
    """The text encoder, holding only the word embeddings that the data uses.

    The other rows get no gradient and no decay, so leaving them out changes no result. It spares
    a multilingual model most of its optimizer's time and memory.
    """

    takes_dict = False

    def __init__(
        self,
        source: str,
        task: Task,
        usage: TokenUsage | None = None,
        pooling: str | None = None,
        seed: int = 0,
    ) -> None:
        config = hub.read_json(hub.need_file(source, hub.CONFIG))
        self._family = family = bert_family.FAMILIES[config["model_type"]]
        names = {str(number): name for number, name in enumerate(task.classes)}
        problem = "multi" if task.is_multilabel else "single"
        self._config = config | {
            "id2label": names,
            "label2id": {name: int(number) for number, name in names.items()},
            "problem_type": f"{problem}_label_classification",
            **({"tfpipe_pooling": pooling} if pooling else {}),
        }
        architecture = bert_family.architecture_of(self._config, len(task.classes))
        weights = bert_family.read_weights(source, family)
        head = [f"{family.classifier}.weight", f"{family.classifier}.bias"]
        keeps_head = head[0] in weights and config.get("id2label") == names
        if not keeps_head:
            weights = {name: values for name, values in weights.items() if name not in head}

        self._table = weights[bert_family.word_table_name(family)]
        self._kept = np.arange(len(self._table))
        if usage:
            usage.check(architecture)
            # Ids up to RoBERTa's padding keep their numbers, since positions depend on it.
            self._kept = np.union1d(usage.ids, range((architecture.position_pad_id or 0) + 1))
        weights[bert_family.word_table_name(family)] = self._table[self._kept]
        architecture = dataclasses.replace(architecture, vocabulary_size=len(self._kept))
        model = TextClassifier(dataclasses.asdict(architecture))
        bert_family.assign(model, family, weights, seed)
        super().__init__(model, head=None if keeps_head else model.classifier)
        # 1e-4 suits MiniLM, and this gives the usual 2.5e-5 and 1.4e-5 for base and large models.
        self.default_learning_rate = min(5e-4, 1e-4 * (384 / architecture.width) ** 2)

    def prepare(self, features: dict[str, Any]) -> Any:
        inputs = super().prepare(features)
        rows = np.zeros(len(self._table), np.int32)
        rows[self._kept] = np.arange(len(self._kept))
        return inputs | {"input_ids": tf.gather(rows, inputs["input_ids"])}

    def configure(self, precision: str, has_static_shapes: bool) -> None:
        super().configure(precision, has_static_shapes)
        self.model.packs = not has_static_shapes

    def tune(self, dropout: float | None, frozen: int | None, recompute: bool) -> None:
        model = self.model
        model.recompute = recompute
        if frozen is not None:
            for part in (model.embeddings, *model.blocks[:frozen]):
                part.trainable = False
        if dropout is not None:
            rates = dict.fromkeys(("dropout", "attention_dropout", "head_dropout"), dropout)
            model.architecture = dataclasses.replace(model.architecture, **rates)

    def save(self, folder: str) -> None:
        weights = bert_family.extract(self.model, self._family)
        name, table = bert_family.word_table_name(self._family), self._table.astype(np.float32)
        table[self._kept] = weights[name]
        bert_family.write_checkpoint(folder, self._config, weights | {name: table})
