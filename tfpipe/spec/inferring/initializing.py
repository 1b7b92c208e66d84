"""`tfpipe init`: the spec that the data suggests, as YAML with the reason for each choice."""

import json
import math
import os
import posixpath
from collections.abc import Sequence
from typing import Any

import yaml

from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import Data, checked
from tfpipe.plumbing.errors import UserError
from tfpipe.plumbing.importing import names_function
from tfpipe.recipe import RUN, split_names
from tfpipe.spec.inferring import choosing
from tfpipe.spec.inferring.choosing import Proposal
from tfpipe.spec.inferring.splits import find_splits

_DEFAULT_FOLDS = 5
_MOST_NAMED = 20


@checked
def init(
    data: Data,
    test: Data | None = None,
    *,
    target: str | Sequence[str] | None = None,
    output: storage.PathLike | None = None,
    inputs: str | Sequence[str] = (),
    model: storage.PathLike | None = None,
    weight: str | None = None,
) -> dict[str, Any]:
    """The spec for a table, a DataFrame or a folder, as a mapping for `tfpipe.shard`.

    With `output` it is also written to that YAML file, which must be new or hold the same.
    """
    proposal = propose(data, test, target, inputs, model, weight)
    if output is not None:
        write_new(storage.absolute(output), proposal)
    return {"data_dir": proposal.base, **_describe(proposal, None)}


def propose(
    data: Any,
    test: Any = None,
    target: Any = None,
    inputs: Any = (),
    model: Any = None,
    weight: str | None = None,
) -> Proposal:
    base, splits = find_splits(data, test)
    model = model and storage.as_path(model)
    proposal = Proposal(base, splits, None if not model or names_function(model) else model)
    if proposal.model and os.path.isdir(proposal.model):
        proposal.model = os.path.abspath(proposal.model)
    targets, names = (
        tuple(split_names(each) if isinstance(each, str) else each or ())
        for each in (target, inputs)
    )
    proposal.inherited = _inputs_of_run(model) if model else {}
    if "folder" in splits["train"]:
        if len(targets) > 1 or weight:
            raise UserError("A folder of classes has one target and no weights. Use a table.")
        choosing.for_folder(proposal, next(iter(targets), None))
    else:
        choosing.for_table(proposal, targets, names, weight)
    return proposal


def _inputs_of_run(model: str) -> dict[str, dict[str, Any]]:
    """A later stage must read what the earlier one did."""
    folder = storage.absolute(model)
    if not storage.exists(path := storage.join(folder, RUN)):
        return {}
    run = json.loads(storage.read(path))
    features = {name: run["spec"]["features"][name] for name in run["config"]["inputs"]}
    for feature in features.values():
        if "stored_in" in feature:
            feature["tokenizer"] = storage.join(folder, feature.pop("stored_in"))
    return features


def _describe(proposal: Proposal, fold: int | None) -> dict[str, Any]:
    described: dict[str, Any] = {"splits": proposal.splits}
    if proposal.holdout and fold is None:
        described["holdout"] = proposal.holdout
    if fold is not None:
        rest = {
            key: value for key, value in (proposal.holdout or {}).items() if key != "validation"
        }
        described["folds"] = {"count": _DEFAULT_FOLDS, **rest}
    return described | {"features": proposal.features}


def as_yaml(proposal: Proposal, folder: str, heading: str = "", fold: int | None = None) -> str:
    """For a file in `folder`. With a `fold`, folds take the holdout's place."""
    if any("frame" in source for source in proposal.splits.values()):
        raise UserError("A spec file cannot hold a DataFrame. Save it as Parquet, and name that.")
    base = proposal.base
    if not (storage.is_remote(base) or storage.is_remote(folder)):
        base = os.path.relpath(os.path.realpath(base), os.path.realpath(folder))
    lines = [f"# {heading}"] * bool(heading) + [_line("data_dir", base)] * (base != ".")
    for key, value in _describe(proposal, fold).items():
        if key not in ("splits", "features"):
            lines.append(_line(key, value))
            continue
        lines.append(f"{key}:")
        for name, described in value.items():
            reason = proposal.reasons.get(name) if key == "features" else None
            if reason and (comment := f"  # {reason[0].upper()}{reason[1:]}.") not in lines:
                lines.append(comment)
            lines.append(f"  {_line(name, described)}")
    if proposal.unused:
        more = f" and {len(proposal.unused) - _MOST_NAMED} more" * (
            len(proposal.unused) > _MOST_NAMED
        )
        lines.append(f"# Not read: {', '.join(proposal.unused[:_MOST_NAMED])}{more}.")
    return "\n".join(lines) + "\n"


def _line(key: str, value: Any) -> str:
    style = {"sort_keys": False, "allow_unicode": True, "width": math.inf}
    return yaml.safe_dump({key: value}, default_flow_style=True, **style).strip()[1:-1]  # type: ignore


def write_new(path: str, proposal: Proposal) -> str:
    text = as_yaml(proposal, posixpath.dirname(path))
    if storage.exists(path) and storage.read(path) != text.encode():
        raise UserError(
            f"{path} is there already, and may hold your edits. Remove it, or name another."
        )
    storage.write(path, text.encode())
    return text
