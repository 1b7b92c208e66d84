"""The run folder: what was trained, on what, and the model that came of it."""

import json
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np

from tfpipe import storage
from tfpipe.errors import UserError, listing, require_extra
from tfpipe.features.base import Feature
from tfpipe.features.classes import Categorical
from tfpipe.features.multilabel import Multilabel
from tfpipe.features.text import Text
from tfpipe.loader.reading import read_file
from tfpipe.loader.selection import Selection
from tfpipe.models import vision
from tfpipe.models.network import Network, Task, TextNetwork, TokenUsage, load_keras_file
from tfpipe.shards.manifest import read_versioned, used_ids_file
from tfpipe.spec import Spec, parse_spec
from tfpipe.tokenizer.bundle import FACTS
from tfpipe.trainer import files

FORMAT_VERSION = 1
RUN = "run.json"
METRICS = "metrics.json"
MODEL = "model"


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: str
    spec: Spec
    config: dict[str, Any]
    """The recipe, with every default settled."""
    model_kind: str
    """`text`, `image` or `custom`."""
    data: str
    """The shards' digest."""

    @property
    def target(self) -> Categorical:
        target = self.spec.features[self.config["target"]]
        assert isinstance(target, Categorical)
        return target

    @property
    def task(self) -> Task:
        return task_of(self.target)

    @property
    def inputs(self) -> list[Feature]:
        return [self.spec.features[name] for name in self.config["inputs"]]

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    @property
    def is_finished(self) -> bool:
        return files.gfile.exists(self.path(METRICS))

    def metrics(self) -> dict[str, Any]:
        return json.loads(read_file(self.path(METRICS)))

    def write(self) -> None:
        described = {key: value for key, value in vars(self).items() if key != "folder"}
        described |= {"spec": self.spec.to_dict()}
        header = {"format": "tfpipe-run", "format_version": FORMAT_VERSION}
        files.write(self.path(RUN), storage.to_json(header | described))

    @classmethod
    def find(cls, folder: storage.PathLike) -> Self | None:
        folder = storage.absolute(folder)
        path = storage.join(folder, RUN)
        if not files.gfile.exists(path):
            return None
        stored = read_versioned(read_file(path), path, "tfpipe-run", FORMAT_VERSION)
        try:
            stored["spec"] = parse_spec(stored["spec"], path)
            return cls(folder=folder, **stored)
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}).") from None

    @classmethod
    def open(cls, folder: storage.PathLike) -> Self:
        run = cls.find(folder)
        if run is None:
            raise UserError(f"{folder} is not a run: it has no {RUN}. `tfpipe train` makes one.")
        if not run.is_finished:
            raise UserError(f"The run {folder} is unfinished. Repeat its `tfpipe train` command.")
        return run

    def network(self, selection: Selection | None = None) -> Network:
        """The trained model; for a selection, with only the embeddings that it needs."""
        if selection:
            self.check_inputs(selection)
        with files.readable(self.path(MODEL)) as folder:
            if self.model_kind == "text":
                usage = token_usage(selection, self.inputs[0].name) if selection else None
                return TextNetwork(folder, self.task, usage)
            if self.model_kind == "image":
                require_extra("vision", "keras_hub")
                return vision.ImageNetwork(load_keras_file(folder))
            return Network(load_keras_file(folder))

    def check_inputs(self, selection: Selection) -> None:
        for ours in self.inputs:
            theirs = selection.manifest.spec.features.get(ours.name)
            if theirs is None:
                raise UserError(
                    f"The run reads the feature {ours.name!r}, but the shards have "
                    f"{listing(selection.manifest.spec.features)}."
                )
            for option in ("kind", "shape", "windows", "is_pair", "classes"):
                if getattr(ours, option, None) != getattr(theirs, option, None):
                    raise UserError(
                        f"The feature {ours.name!r} has another `{option}` in the shards than in "
                        "the run. Convert the data with the run's spec."
                    )
            if isinstance(ours, Text) and isinstance(theirs, Text):
                vocabulary = vocabulary_of(self.folder, ours)
                check_vocabulary(selection, theirs, vocabulary, self.folder, ours.tokenizer)


def task_of(target: Categorical) -> Task:
    return Task(target.names, isinstance(target, Multilabel))


def vocabulary_of(folder: str, feature: Text) -> str:
    return json.loads(read_file(storage.join(folder, f"{feature.stored_in}/{FACTS}")))["vocabulary"]


def check_vocabulary(
    selection: Selection, feature: Text, vocabulary: str, model: str, tokenizer: str
) -> None:
    if vocabulary_of(selection.folder, feature) != vocabulary:
        raise UserError(
            f"The model {model!r} has another vocabulary than {feature.tokenizer!r}, which "
            f"tokenized the shards. Set `tokenizer: {tokenizer}` in the spec and convert again."
        )


def token_usage(selection: Selection, feature: str) -> TokenUsage:
    """In all splits, since one network serves training and validation."""
    path = storage.join(selection.folder, used_ids_file(selection.manifest.spec, feature))
    used = np.flatnonzero(np.unpackbits(np.frombuffer(read_file(path), np.uint8)))
    longest = max(split.lengths[-1] for split in selection.manifest.splits.values())
    return TokenUsage(
        np.union1d(used, [getattr(selection.manifest.spec.features[feature], "pad_id", 0)]), longest
    )


def load_model(run: storage.PathLike) -> keras.Model:
    """A run's Keras model, in float32. It takes what the loader gives, and returns logits."""
    return Run.open(run).network().model
