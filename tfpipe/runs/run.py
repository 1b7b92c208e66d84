"""The run folder: what was trained, on what, and the model that came of it."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from tfpipe.features.base import Feature
from tfpipe.loader.selection import Selection
from tfpipe.models import registry
from tfpipe.models.network import Network, Request, layers_with_weights
from tfpipe.plumbing import folders, hub, options, storage
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.plumbing.importing import names_function
from tfpipe.recipe import RUN, Recipe
from tfpipe.runs import format_1, vocabulary
from tfpipe.runs.learnt import Learnt, Stage, sources_of
from tfpipe.shards.manifest import read_versioned
from tfpipe.spec.parsing import parse_spec
from tfpipe.spec.schema import Spec
from tfpipe.tasks import task_for
from tfpipe.tasks.base import Head, Task, along_outputs

FORMAT_VERSION = 2
MODEL, CHECKPOINTS = "model", "checkpoints"

_METRICS, _LEARNT_KEYS = "metrics.json", "learnt.keys"
_UNITS_APART = 5


@dataclass(frozen=True, kw_only=True)
class Run:
    folder: str
    spec: Spec
    recipe: Recipe
    """With every default settled."""
    model_kind: str
    """Its name in the registry."""
    data: str
    """The shards' digest."""
    replicas: int | None = None
    """Those that it started on, to which a token budget's batches are fitted."""
    left_open: list[str] | None = None
    """The options that were settled from its first devices, and that it keeps on others."""
    units: dict[str, list[float]] | None = None
    """The `scale` and `offset` of each output, as its training rows had them."""
    lineage: dict[str, Any] | None = None
    """`Learnt`, with a checksum in place of its keys. Format 1 has none."""

    @cached_property
    def tasks(self) -> list[Task]:
        return [task_for(self.spec.features[name]) for name in self.recipe.target]

    @property
    def width(self) -> int:
        return sum(task.width for task in self.tasks)

    @property
    def inputs(self) -> list[Feature]:
        return [self.spec.features[name] for name in self.recipe.inputs]

    @property
    def columns(self) -> list[str]:
        """Of a table, that its inputs read."""
        return list(dict.fromkeys(column for each in self.inputs for column in each.columns))

    def suits(self, tasks: list[Task], heads: list[Head]) -> bool:
        """Whether its last layer can serve them. In far other units it would never catch up."""
        if tasks != self.tasks or not self.units:
            return tasks == self.tasks
        scales = np.array([self.units["scale"], along_outputs(heads, "scale")])
        apart = np.abs(along_outputs(heads, "offset") - self.units["offset"])
        return bool((np.maximum(apart, scales.max(0)) <= _UNITS_APART * scales.min(0)).all())

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    @property
    def is_finished(self) -> bool:
        return storage.exists(self.path(_METRICS))

    def metrics(self) -> dict[str, Any]:
        return json.loads(storage.read(self.path(_METRICS)))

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
        keys = learnt.keys.tobytes()
        lineage = {
            "stages": list(map(vars, learnt.stages)),
            "keys": hashlib.sha256(keys).hexdigest(),
        }
        described = {
            "format": "tfpipe-run",
            "format_version": FORMAT_VERSION,
            "spec": self.spec.to_dict(),
            "config": self.recipe.to_dict(),
            **{
                name: getattr(self, name)
                for name in ("model_kind", "data", "replicas", "left_open", "units")
            },
            "lineage": vars(learnt) | lineage,
        }
        folders.write(self.path(RUN), storage.to_json(described))
        folders.write(self.path(_LEARNT_KEYS), keys)

    def finish(self, metrics: dict[str, Any]) -> None:
        folders.write(self.path(_METRICS), storage.to_json(metrics))

    def thresholds(self) -> list[dict[str, float]]:
        """For each task."""
        stored = self.metrics()
        further = [stored.get("further_thresholds", {}).get(n, {}) for n in self.recipe.target[1:]]
        return [stored.get("thresholds") or {}, *further]

    @classmethod
    def find(cls, folder: storage.PathLike) -> Self | None:
        folder = storage.absolute(folder)
        path = storage.join(folder, RUN)
        try:
            stored, version = read_versioned(storage.read(path), path, "tfpipe-run", FORMAT_VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            spec, config = parse_spec(stored.pop("spec"), path), stored.pop("config")
            if version == 1:
                crops = (getattr(spec.features[name], "crop", None) for name in config["inputs"])
                config = format_1.config_of(config, any(crops))
            return cls(
                folder=folder, spec=spec, recipe=options.build(Recipe, config, path), **stored
            )
        except (KeyError, TypeError) as error:
            raise UserError(f"{path} is damaged ({error!r}).") from None

    @classmethod
    def open(cls, folder: storage.PathLike) -> Self:
        run = cls.find(folder)
        if run is None:
            raise UserError(f"{folder} is not a run: it has no {RUN}. `tfpipe train` makes one.")
        return run.if_finished()

    def if_finished(self) -> Self:
        if not self.is_finished:
            raise UserError(
                f"The run {self.folder} is unfinished. Repeat its `tfpipe train` command."
            )
        return self

    def network(self, selection: Selection | None = None) -> Network:
        """The trained model; for a selection, with only the embeddings that it needs."""
        if selection:
            self.check_inputs(selection)
        request = Request(
            inputs=self.inputs,
            heads=[task.head() for task in self.tasks],
            token_usage=lambda name: vocabulary.token_usage(selection, name) if selection else None,
        )
        return self.open_network(request)

    def open_network(self, request: Request) -> Network:
        kind = registry.kind_named(self.model_kind)
        with folders.readable(self.path(MODEL)) as folder:
            network = registry.build(kind, folder, request, is_stored=True)
        if self.lineage is None and self.recipe.freeze_layers:  # Format 1 stored them as frozen.
            for layer in layers_with_weights(network.model)[: self.recipe.freeze_layers]:
                layer.trainable = not isinstance(layer, network.always_frozen)
        return network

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
            vocabulary.check_run(selection, ours, theirs, self.folder)


def _format_1_stages(run: Run, seen: list[str]) -> list[Stage]:
    """Such a run names only the model that it started from, which may be a run that is gone."""
    split, model = run.recipe.train_split, run.recipe.model
    sources = sources_of(run.spec, split)
    own = Stage(data=run.data, split=split, fold=run.recipe.fold, sources=sources)
    earlier = Run.find(model)
    if earlier and earlier.lineage is None and earlier.folder not in seen:
        return [*_format_1_stages(earlier, [*seen, run.folder]), own]
    is_first = not earlier and (names_function(model) or hub.at_hand(model, hub.CONFIG))
    return [own] if is_first else [Stage(), own]
