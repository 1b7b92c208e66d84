"""The run folder: what was trained, on what, and the model that came of it."""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np

from tfpipe import storage
from tfpipe.arguments import checked
from tfpipe.errors import UserError, listing, require_extra
from tfpipe.features.base import Feature
from tfpipe.features.classes import Categorical
from tfpipe.features.multilabel import Multilabel
from tfpipe.features.text import Text
from tfpipe.loader.selection import Selection
from tfpipe.models import hub, keras_file, vision
from tfpipe.models.network import Network, Task, TextNetwork, TokenUsage, layers_with_weights
from tfpipe.recipe import names_function
from tfpipe.shards.manifest import read_versioned, used_ids_file
from tfpipe.spec import Spec, parse_spec
from tfpipe.tokenizer.bundle import FACTS
from tfpipe.trainer import files
from tfpipe.trainer.learnt import Learnt, Stage, sources_of

FORMAT_VERSION = 2
RUN = "run.json"
METRICS = "metrics.json"
MODEL = "model"

_LEARNT_KEYS = "learnt.keys"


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
    replicas: int | None = None
    """Those that it started on, to which a token budget's batches are fitted."""
    lineage: dict[str, Any] | None = None
    """`Learnt`, with a checksum in place of its keys. Format 1 has none."""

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
        return storage.exists(self.path(METRICS))

    def metrics(self) -> dict[str, Any]:
        return json.loads(storage.read(self.path(METRICS)))

    def learnt(self) -> Learnt:
        if self.lineage is None:
            return Learnt.nothing(*_format_1_stages(self, seen=[]))
        stored, keys = self.lineage, storage.read(self.path(_LEARNT_KEYS))
        if hashlib.sha256(keys).hexdigest() != stored["keys"]:
            raise UserError(f"{self.path(_LEARNT_KEYS)} is damaged. Copy the run again.")
        stages = tuple(Stage(**each) for each in stored["stages"])
        return Learnt(
            stages, tuple(stored["features"]), np.frombuffer(keys, "<u8"), stored["chance"]
        )

    def write(self, learnt: Learnt) -> None:
        described = {key: value for key, value in vars(self).items() if key != "folder"}
        keys = learnt.keys.tobytes()
        lineage = {
            "stages": list(map(vars, learnt.stages)),
            "keys": hashlib.sha256(keys).hexdigest(),
        }
        described |= {"spec": self.spec.to_dict(), "lineage": vars(learnt) | lineage}
        header = {"format": "tfpipe-run", "format_version": FORMAT_VERSION}
        files.write(self.path(RUN), storage.to_json(header | described))
        files.write(self.path(_LEARNT_KEYS), keys)

    @classmethod
    def find(cls, folder: storage.PathLike) -> Self | None:
        folder = storage.absolute(folder)
        path = storage.join(folder, RUN)
        try:
            stored, version = read_versioned(storage.read(path), path, "tfpipe-run", FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            stored["spec"] = parse_spec(stored["spec"], path)
            run = cls(folder=folder, **stored)
            if version == 1 and not any(getattr(each, "crop", None) for each in run.inputs):
                # It named crop by default, where that did nothing.
                run.config["augment"] = [a for a in run.config["augment"] if a != "crop"] or [
                    "none"
                ]
            return run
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
            model, own_precision = keras_file.load(folder)
        if self.lineage is None:  # Format 1 stored the layers that it froze as frozen.
            for layer in layers_with_weights(model)[: self.config["freeze_layers"] or 0]:
                layer.trainable = True
        is_image = self.model_kind == "image"
        return vision.ImageNetwork(model) if is_image else Network(model, own_precision)

    def check_inputs(self, selection: Selection) -> None:
        for ours in self.inputs:
            theirs = selection.manifest.spec.features.get(ours.name)
            if theirs is None:
                raise UserError(
                    f"The run reads the feature {ours.name!r}, but the shards have "
                    f"{listing(selection.manifest.spec.features)}."
                )
            for option in ("kind", "shape", "windows", "bits", "is_pair", "classes"):
                if getattr(ours, option, None) != getattr(theirs, option, None):
                    raise UserError(
                        f"The feature {ours.name!r} has another `{option}` in the shards than in "
                        "the run. Convert the data with the run's spec."
                    )
            if isinstance(ours, Text) and isinstance(theirs, Text):
                facts = storage.read(self.path(f"{ours.stored_in}/{FACTS}"))
                vocabulary = json.loads(facts)["vocabulary"]
                check_vocabulary(selection, theirs, vocabulary, self.folder, ours.tokenizer)


def task_of(target: Categorical) -> Task:
    return Task(target.names, isinstance(target, Multilabel))


def _format_1_stages(run: Run, seen: list[str]) -> list[Stage]:
    """Such a run names only the model that it started from, which may be a run that is gone."""
    split, model = run.config["train_split"], run.config["model"]
    sources = sources_of(run.spec, split)
    own = Stage(data=run.data, split=split, fold=run.config["fold"], sources=sources)
    earlier = Run.find(model)
    if earlier and earlier.lineage is None and earlier.folder not in seen:
        return [*_format_1_stages(earlier, [*seen, run.folder]), own]
    is_first = not earlier and (names_function(model) or hub.is_here(model))
    return [own] if is_first else [Stage(), own]


def check_vocabulary(
    selection: Selection, feature: Text, vocabulary: str, model: str, tokenizer: str
) -> None:
    if (
        json.loads(selection.shards.read(f"{feature.stored_in}/{FACTS}"))["vocabulary"]
        != vocabulary
    ):
        raise UserError(
            f"The model {model!r} has another vocabulary than {feature.tokenizer!r}, which "
            f"tokenized the shards. Set `tokenizer: {tokenizer}` in the spec and convert again."
        )


def token_usage(selection: Selection, feature: str) -> TokenUsage:
    """In all splits, since one network serves training and validation."""
    bitmap = selection.shards.read(used_ids_file(selection.manifest.spec, feature))
    used = np.flatnonzero(np.unpackbits(np.frombuffer(bitmap, np.uint8)))
    longest = max(split.lengths[-1] for split in selection.manifest.splits.values())
    return TokenUsage(
        np.union1d(used, [getattr(selection.manifest.spec.features[feature], "pad_id", 0)]), longest
    )


@checked
def load_model(run: storage.PathLike) -> keras.Model:
    """A run's Keras model, in float32. It takes what the loader gives, and returns logits."""
    return Run.open(run).network().model
