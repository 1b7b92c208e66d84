"""A model's folder, name or `name@revision` -> its files on this machine. Never code."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError

WEIGHTS = "model.safetensors"
CONFIG = "config.json"

_INDEX = f"{WEIGHTS}.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_CONVERTER = "SFconvertbot"  # Hugging Face's own account for this.


class Unavailable(UserError):
    """It may well exist."""


def name_and_revision(model: str) -> tuple[str, str | None]:
    name, _, revision = model.partition("@")
    return (model, None) if os.path.isdir(model) else (name, revision or None)


def at_hand(model: str, name: str) -> str | None:
    """The file in a folder or in the cache. The network is not asked."""
    if os.path.isdir(model):
        return path if os.path.isfile(path := os.path.join(model, name)) else None
    from huggingface_hub import try_to_load_from_cache

    repository, revision = name_and_revision(model)
    with suppress(ValueError):
        cached = try_to_load_from_cache(repository, name, revision=revision)
        return cached if isinstance(cached, str) else None
    return None


def find_file(model: str, name: str) -> str | None:
    if (path := at_hand(model, name)) or os.path.isdir(model):
        return path
    import huggingface_hub.errors

    repository, revision = name_and_revision(model)
    try:
        return huggingface_hub.hf_hub_download(repository, name, revision=revision)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        if name != CONFIG and _status(error) == 404:  # As mirrors say it.
            return None
        if reason := _refusal(model, name, error):
            raise Unavailable(reason) from None
        raise UserError(
            f"Unknown model {model!r}: it is no folder, and Hugging Face did not provide it "
            f"({type(error).__name__}). Check the name, such as google-bert/bert-base-uncased. "
            "For a private one, run `hf auth login`."
        ) from None


def explain_refusal(model: str) -> None:
    """Raises if the model is gated or out of reach, of which transformers' errors say little."""
    try:
        find_any(model, ("tokenizer.json", "tokenizer_config.json"))
    except Unavailable:
        raise
    except UserError:
        return


def _status(error: BaseException) -> int | None:
    answers = (getattr(each, "response", None) for each in (error, error.__cause__))
    return next((answer.status_code for answer in answers if answer is not None), None)


def _refusal(model: str, name: str, error: Exception) -> str | None:
    from huggingface_hub import errors

    repository, revision = name_and_revision(model)
    if isinstance(error, errors.GatedRepoError):
        return (
            f"The model {repository!r} is gated. Accept its terms on its Hugging Face page, "
            "and then run `hf auth login` or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"The model {repository!r} has no branch, tag or commit {revision!r}."
    if isinstance(error, errors.LocalEntryNotFoundError) and not _status(error):
        is_switched_off = isinstance(error.__cause__, errors.OfflineModeIsEnabled)
        cause = "HF_HUB_OFFLINE is set" if is_switched_off else "Hugging Face cannot be reached"
        return (
            f"This machine is offline ({cause}), and its cache lacks the {name} of {model!r}. "
            "Download the model where there is a network, and give its folder."
        )
    return None


def find_any(model: str, names: tuple[str, ...]) -> str | None:
    """Cached files first, since asking about a file that does not exist needs the network."""
    found = (find(model, name) for find in (at_hand, find_file) for name in names)
    return next(filter(None, found), None)


def has_weights(folder: str) -> bool:
    return bool(at_hand(folder, WEIGHTS) or at_hand(folder, _INDEX))


def need_file(model: str, name: str) -> str:
    if path := find_file(model, name):
        return path
    raise UserError(f"The model {model!r} has no {name}, which `save_pretrained` would write.")


def config_of(model: str) -> dict[str, Any]:
    return read_json(need_file(model, CONFIG))


def weight_files(model: str) -> list[str]:
    """Its safetensors, which lie beside its config."""
    from huggingface_hub import constants

    need_file(model, CONFIG)
    note = Path(constants.HF_HOME, "tfpipe-conversions", model.replace("/", "--"))
    is_noted = not os.path.isdir(model) and note.is_file()
    source = note.read_text() if is_noted else model
    first = find_any(source, (WEIGHTS, _INDEX))
    if not first and not os.path.isdir(model) and (converted := _converted(model)):
        source, first = converted, find_any(converted, (WEIGHTS, _INDEX))
        with suppress(OSError):  # So that it opens offline from now on.
            storage.write(str(note), source.encode())
    if not first:
        raise UserError(
            f"The model {model!r} has no {WEIGHTS}, as transformers' `save_pretrained` writes it. "
            "Pickled weights could run code, so tfpipe never opens those."
        )
    need_file(source, CONFIG)
    if first.endswith(WEIGHTS):
        return [first]
    names = sorted({*map(str, read_json(first).get("weight_map", {}).values())})
    if not names or not all(re.fullmatch(r"[\w.-]+\.safetensors", name) for name in names):
        raise UserError(f"{first} must list safetensors files that lie beside it.")
    return [need_file(source, name) for name in names]


def _converted(model: str) -> str | None:
    """The pull request in which Hugging Face has made safetensors of these very weights."""
    import huggingface_hub
    from huggingface_hub.errors import HfHubHTTPError

    api, (repository, revision) = huggingface_hub.HfApi(), name_and_revision(model)

    def pickles(revision: str | None) -> set[str]:
        found = api.get_paths_info(repository, list(_PICKLES), revision=revision)
        return {each.blob_id for each in found}  # type: ignore[union-attr]

    with suppress(HfHubHTTPError):  # A mirror has no discussions.
        own = pickles(revision)
        for each in api.get_repo_discussions(
            repository, author=_CONVERTER, discussion_type="pull_request"
        ):
            if own and each.author == _CONVERTER and pickles(each.git_reference) == own:
                return f"{repository}@{each.git_reference}"
    return None


def read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
