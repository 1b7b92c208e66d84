"""A model's name or folder -> its files on this machine. Only data is read, never code."""

import json
import os
from contextlib import suppress
from typing import Any

from tfpipe.plumbing.errors import UserError

WEIGHTS = "model.safetensors"
CONFIG = "config.json"


def find_file(model: str, name: str) -> str | None:
    if os.path.isdir(model):
        return path if os.path.isfile(path := os.path.join(model, name)) else None
    import huggingface_hub.errors

    try:
        # As with tokenizers, a cached model is used without asking the network.
        cached = huggingface_hub.try_to_load_from_cache(model, name)
        return cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(model, name)
    except huggingface_hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError) as error:
        answer = getattr(error.__cause__, "response", None)
        if name != CONFIG and getattr(answer, "status_code", None) == 404:  # As mirrors say it.
            return None
        raise UserError(
            f"Unknown model {model!r}: it is no folder, and Hugging Face did not provide it "
            f"({type(error).__name__}). Check the name, such as google-bert/bert-base-uncased."
        ) from None


def has_any(model: str, names: tuple[str, ...]) -> bool:
    """Cached files first, since asking about a file that does not exist needs the network."""
    from huggingface_hub import try_to_load_from_cache

    cached = () if os.path.isdir(model) else (try_to_load_from_cache(model, n) for n in names)
    return any(isinstance(path, str) for path in cached) or any(find_file(model, n) for n in names)


def is_here(model: str) -> bool:
    """Whether it is a checkpoint in a folder or in the cache. The network is not asked."""
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        if isinstance(try_to_load_from_cache(model, CONFIG), str):
            return True
    return os.path.isfile(os.path.join(model, CONFIG))


def need_file(model: str, name: str) -> str:
    if path := find_file(model, name):
        return path
    raise UserError(
        f"The model {model!r} has no {name}. tfpipe reads {CONFIG} and {WEIGHTS}, as transformers' "
        "`save_pretrained` writes them; pickled weights could run code, so it never opens those."
    )


def read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8") as file:
            return json.load(file)
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
