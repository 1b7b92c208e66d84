"""A tokenizer's name or folder -> the files that shards and runs keep of it.

transformers decides how a tokenizer is built, but takes seconds to import. So it is asked once,
and what it saves is cached by its version and the source files' content.
"""

import hashlib
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

from tfpipe.plumbing import hub, storage
from tfpipe.plumbing.errors import UserError

Bundle = dict[str, bytes]

FACTS = "tfpipe-tokenizer.json"
CHARACTERS = "characters"
PAD, START, END = 0, 1, 2
FIRST_BYTE_ID = 3

_LONGEST_DEFAULT = 512
_FILE_TYPES = (".json", ".txt", ".model", ".codes", ".spm")
_CHARACTER_FACTS = {
    "engine": CHARACTERS,
    "pad_id": PAD,
    "vocabulary": CHARACTERS,
    "vocabulary_size": FIRST_BYTE_ID + 256,
    "max_length": _LONGEST_DEFAULT,
    "single": {"specials": [[START], [END]]},
    "pair": {"specials": [[START], [END], [END]], "types": [[0], 0, [0], 1, [1]]},
}


def facts_of(bundle: Bundle) -> dict[str, Any]:
    return json.loads(bundle[FACTS])


def digest_of(bundle: Bundle) -> str:
    digest = hashlib.sha256()
    for name in sorted(bundle):
        digest.update(name.encode() + bundle[name])
    return digest.hexdigest()[:16]


def read_bundle(folder: str) -> Bundle:
    return {name: storage.read(storage.join(folder, name)) for name in storage.files_below(folder)}


def resolve(name: str, base: str = "") -> Bundle:
    """`name` is `characters`, a folder (looked for below `base` first) or a Hugging Face name."""
    if name == CHARACTERS:
        return {FACTS: storage.to_json(_CHARACTER_FACTS)}
    for folder in (storage.join(base, name), name):
        if storage.exists(storage.join(folder, FACTS)):
            return read_bundle(folder)
        if os.path.isdir(folder):
            name = os.path.abspath(folder)
            break
    if (cached := _cache_entry(name)) and cached.is_dir():
        return read_bundle(str(cached))
    with tempfile.TemporaryDirectory() as folder:
        _export_in_child(name, folder)
        bundle = read_bundle(folder)
    if cached := _cache_entry(name):
        with suppress(OSError):  # A read-only home, or another process was first.
            cached.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=cached.parent) as filling:
                for file, content in bundle.items():
                    storage.write(storage.join(filling, file), content)
                os.rename(filling, cached)
    return bundle


def _cache_entry(name: str) -> Path | None:
    from huggingface_hub import constants

    folder = Path(name)
    if not folder.is_dir():
        if not (path := hub.at_hand(name, hub.CONFIG) or hub.at_hand(name, "tokenizer.json")):
            return None
        folder = Path(path).parent
    sources = {
        file.name: storage.sha256(str(file)).encode()
        for file in folder.iterdir()
        if file.suffix in _FILE_TYPES and file.is_file()
    }
    sources["by"] = (
        importlib.metadata.version("transformers").encode() + Path(__file__).read_bytes()
    )
    return Path(constants.HF_HOME, "tfpipe-tokenizers", digest_of(sources))


def _export_in_child(name: str, folder: str) -> None:
    # With PyTorch hidden, transformers imports in a third of the time.
    program = (
        "import sys; sys.modules['torch'] = None; sys.path[:] = sys.argv[3:];"
        "from tfpipe.tokenizer.bundle import export; export(*sys.argv[1:3])"
    )
    command = [sys.executable, "-c", program, name, folder, *sys.path]
    child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    if child.returncode:
        hub.explain_refusal(name)
        reason = (child.stdout or child.stderr or "no reason given").strip().splitlines()[-1]
        raise UserError(
            f"Cannot load the tokenizer {name!r} ({reason[:200]}). "
            "Give a Hugging Face name, such as google-bert/bert-base-uncased, or a folder."
        )


def export(name: str, folder: str) -> None:
    from transformers import AutoTokenizer
    from transformers.utils import sentencepiece_model_pb2_new

    # SentencePiece's own copy loads only on the very newest protobuf, which Colab lacks.
    sys.modules["sentencepiece.sentencepiece_model_pb2"] = sentencepiece_model_pb2_new
    try:
        name, revision = hub.name_and_revision(name)
        tokenizer = AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=False)
        vocabulary = sorted(tokenizer.get_vocab().items())
        if len(vocabulary) <= len(tokenizer.all_special_ids):
            raise ValueError("it has no vocabulary file")
    except Exception as error:
        print(str(error).strip().splitlines()[0])
        raise
    tokenizer.save_pretrained(folder)
    pad_ids = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
    facts = {
        "engine": "tokenizers" if tokenizer.is_fast else "transformers",
        "pad_id": next(pad_id for pad_id in pad_ids if pad_id is not None),
        "vocabulary": hashlib.sha256(json.dumps(vocabulary).encode()).hexdigest()[:16],
        "vocabulary_size": max(number for _, number in vocabulary) + 1,
        "max_length": min(tokenizer.model_max_length, _LONGEST_DEFAULT),
        "single": _template(tokenizer, ["a"]),
        "pair": _template(tokenizer, ["a", "b"]),
    }
    Path(folder, FACTS).write_bytes(storage.to_json(facts))


def _template(tokenizer: Any, texts: list[str]) -> dict[str, list]:
    """The special tokens before, between and after texts, and the token type of each part."""
    probe = tokenizer(*texts, return_special_tokens_mask=True, return_token_type_ids=True)
    ids, types, mask = probe["input_ids"], probe["token_type_ids"], probe["special_tokens_mask"]
    template: dict[str, list] = {"specials": [], "types": []}
    end = 0
    for text in texts:
        start = mask.index(0, end)
        template["specials"].append(ids[end:start])
        template["types"] += [types[end:start], types[start]]
        end = start + len(tokenizer(text, add_special_tokens=False)["input_ids"])
    template["specials"].append(ids[end:])
    template["types"].append(types[end:])
    return template
