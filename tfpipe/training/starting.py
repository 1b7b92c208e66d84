"""`tfpipe train`, up to where Keras is needed: from any data to shards and a whole recipe."""

import io
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.plumbing import folders, hub, launcher, options, runtime, storage
from tfpipe.plumbing.arguments import Data, checked
from tfpipe.plumbing.errors import MissingOptions, UserError, brief, listing
from tfpipe.plumbing.importing import Functions
from tfpipe.recipe import RUN, SHARDS, SPEC, TABLE_MODEL, Recipe, gather_options, rejoined
from tfpipe.shards.manifest import MANIFEST, Manifest
from tfpipe.spec.parsing import parse_spec, read_description

_FRAME = "train.parquet"
_OWN_FILES = {SPEC, SHARDS, _FRAME}
_OUTPUT = {"-o": "a folder for the run"}


@checked
def train(
    shards: Data,
    output: storage.PathLike | None = None,
    *,
    config: storage.PathLike | None = None,
    callbacks: Sequence[Callable] = (),
    **options: Any,
) -> dict[str, Any]:
    """Trains a model into the run folder `output`, and returns what `metrics.json` holds.

    `shards` may also be a spec, a table, a DataFrame or a folder with a folder for each class. The
    shards, and the spec that is inferred, are then kept in `output`.

    `options` are the fields of `tfpipe.recipe.Recipe`, and override the YAML file `config`.
    `model`, `augment` and `loss` may be functions. Each of `callbacks` gets the figures of every
    update and validation, and may return True to end the run.

    Called again with the same arguments, it resumes an unfinished run.
    """
    functions = Functions()
    folder, run, recipe = settle(shards, output, config, options, functions)
    runtime.start_keras(recipe.backend)
    from tfpipe.training import session

    return session.train(folder, run, recipe, functions, callbacks)


def settle(
    data: Any, output: Any, config: Any, overrides: dict[str, Any], functions: Functions
) -> tuple[str, str, Recipe]:
    """The shards' folder, the run's, and the recipe."""
    given, where = gather_options(config, overrides, functions)
    recipe = options.build(Recipe, {"model": "", "target": ()} | given, where)
    run = None if output is None else storage.absolute(output)
    path = "" if hasattr(data, "iloc") else storage.absolute(data)
    is_shards = path and storage.exists(storage.join(path, MANIFEST))
    is_inferred = not is_shards and _is_inferred(path)
    manifest = Manifest.read(path := path if is_shards else _convert(data, path, run, recipe))
    if recipe.target:
        given["target"] = rejoined(recipe.target, manifest.spec.features)
    if (
        is_inferred
        and recipe.model
        and storage.exists(storage.join(storage.absolute(recipe.model), RUN))
    ):
        given.pop("inputs", None)  # The spec has the earlier run's.
    elif is_inferred and recipe.inputs:  # They named columns, and the spec now holds just those.
        given["inputs"] = [
            name
            for name, each in manifest.spec.features.items()
            if each.is_input_by_default and name not in (*given.get("target", ()), recipe.weight)
        ]
    recipe = options.build(Recipe, {"model": "", "target": ()} | given, where)
    missing = {} if run else dict(_OUTPUT)
    chosen = _defaults(manifest, recipe, missing)
    if missing or not run:
        raise MissingOptions(missing)
    if chosen and launcher.worker_number() is None:
        print(" ".join(f"The {k} is {v!r}." for k, v in chosen.items()), file=sys.stderr)
    return path, run, options.build(Recipe, given | chosen, where)


def _defaults(manifest: Manifest, recipe: Recipe, missing: dict[str, str]) -> dict[str, str]:
    """What the shards imply. What they do not is added to `missing`."""
    features = [manifest.spec.features[n] for n in manifest.split(recipe.train_split).features]
    chosen = {}
    if not recipe.target:
        free = [f for f in features if f.name not in (*recipe.inputs, recipe.weight)]
        labels = [f.name for f in free if f.role == "class" and not f.is_input_by_default]
        # The converter bins a number that is all there is to learn.
        labels = labels or [f.name for f in free if f.role == "numbers" and f.stratum_names]
        if len(labels) == 1:
            chosen["target"] = labels[0]
        else:
            labels = labels or [f.name for f in free if f.role == "numbers"]
            missing["--target"] = f"the label to predict, of {listing(labels)}"
    if not recipe.model:
        named = recipe.inputs
        contents = [f for f in features if f.role == "content" and (f.name in named or not named)]
        if model := _model_for(contents):
            chosen["model"] = model
        else:
            missing["--model"] = "a Hugging Face name, a folder, a run or package.module:function"
    return chosen


def _model_for(contents: list) -> str | None:
    from tfpipe.spec.inferring.pretrained import picture_model
    from tfpipe.tokenizer.bundle import CHARACTERS

    match contents:
        case []:
            return TABLE_MODEL
        case [Picture()]:
            return picture_model()
        case [Text(tokenizer=name)] if name != CHARACTERS:
            is_folder = os.path.isdir(name) or name.startswith((".", "/")) or name.count("/") > 1
            return name if not is_folder or hub.has_weights(name) else None
    return None


def _is_inferred(path: str) -> bool:
    return not path.lower().endswith((".yaml", ".yml"))


def _convert(data: Any, path: str, run: str | None, recipe: Recipe) -> str:
    """Into the run's folder. The shards of a run that has begun are never replaced."""
    from tfpipe.converter.conversion import convert
    from tfpipe.converter.settings import Settings
    from tfpipe.converter.workspace import check_is_loadable
    from tfpipe.inspection.report import summary

    if run is None:
        missing = dict(_OUTPUT)
        try:
            if _is_inferred(path):
                _propose(data, recipe)
        except MissingOptions as error:
            missing = error.options | missing
        raise MissingOptions(missing)
    shards = storage.join(run, SHARDS)
    check_is_loadable(shards)
    if launcher.worker_number() is not None:  # Their launcher has converted.
        return shards
    has_begun = storage.exists(storage.join(run, RUN))
    others = [n for n in storage.entries(run) if n not in _OWN_FILES and not n.startswith(".")]
    if (others and not has_begun) or (has_begun and not storage.exists(shards)):
        raise folders.occupied(run, others, "the run")
    spec = _kept_spec(data, path, run, recipe) if _is_inferred(path) else path
    description, where, base = read_description(spec)
    refusal = (
        f"The spec or the data has changed since the run in {run} began. "
        f"Train into a new folder: tfpipe train {spec} -o NEW"
    )
    settings = Settings(refusal=refusal if has_begun else "")
    manifest = convert(parse_spec(description, where), storage.absolute(base), shards, settings)
    if not has_begun:
        print(summary(manifest), file=sys.stderr)
    return shards


def _propose(data: Any, recipe: Recipe) -> Any:
    from tfpipe.spec.inferring.initializing import propose

    return propose(data, None, recipe.target, recipe.inputs, recipe.model or None, recipe.weight)


def _kept_spec(data: Any, path: str, run: str, recipe: Recipe) -> str:
    """Inferred once. The same command then takes it as it stands, with any edits."""
    from tfpipe.spec.inferring.initializing import as_yaml

    spec, frame = storage.join(run, SPEC), None if path else _as_parquet(data)
    asked = {
        "target": ",".join(recipe.target),
        "weight": recipe.weight,
        "inputs": recipe.inputs,
        "model": recipe.model,
    }
    asked |= {"data": os.path.basename(path), "folds": recipe.fold is not None}  # type: ignore
    heading = f"Inferred for {json.dumps({key: value for key, value in asked.items() if value})}"
    if storage.exists(spec):
        same_frame = frame is None or storage.read(storage.join(run, _FRAME)) == frame
        base, real = read_description(spec)[2], os.path.realpath
        same_place = (
            not path
            or storage.is_remote(path)
            or real(base) in (real(path), real(os.path.dirname(path)))
        )
        earlier = storage.read(spec).partition(b"\n")[0].decode(errors="replace").removeprefix("# ")
        if not (earlier == heading and same_frame and same_place):
            raise UserError(
                f"{spec} was inferred for other data or options ({brief(earlier, 200)}). Give a "
                f"new folder, or train on that spec: tfpipe train {spec} -o {run}"
            )
        return spec
    proposal = _propose(data, recipe)
    if frame is not None:
        storage.write(storage.join(run, _FRAME), frame)
        source = proposal.splits["train"]
        source["files"] = storage.join(run, _FRAME)
        del source["frame"]
    text = as_yaml(proposal, run, heading, recipe.fold)
    storage.write(spec, text.encode())
    print(
        f"The spec, which you may edit, is in {spec}:",
        text.partition("\n")[2],
        sep="\n",
        file=sys.stderr,
    )
    return spec


def _as_parquet(frame: Any) -> bytes:
    from tfpipe.converter.readers.columnar import write_frame

    write_frame(frame, content := io.BytesIO())
    return content.getvalue()
