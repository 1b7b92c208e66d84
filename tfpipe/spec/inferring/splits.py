"""What the user named -> the source of each split."""

import posixpath
from typing import Any

from tfpipe.converter.inputs import format_of, parts_in
from tfpipe.converter.readers.folder import SPLIT_FOLDERS
from tfpipe.converter.workspace import WORK
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.spec.inferring.columns import words_in


def find_splits(data: Any, test: Any) -> tuple[str, dict[str, dict[str, Any]]]:
    """The folder that paths start from, and each split's source as a spec writes it."""
    base, splits = _of(data)
    if test is not None:
        other, found = _of(test)
        source = found.get("test") or found["train"]
        for key in source.keys() & {"files", "folder"}:
            source[key] = storage.join(other, source[key]).removeprefix(f"{base}/")
        is_validation = (
            _split_named(source.get("files") or source.get("folder") or "") == "validation"
        )
        splits["validation" if is_validation else "test"] = source
    return base, splits


def _of(data: Any) -> tuple[str, dict[str, dict[str, Any]]]:
    if hasattr(data, "iloc"):
        return storage.absolute("."), {"train": {"frame": data}}
    path = storage.absolute(data)
    base, name = posixpath.split(path)
    if not storage.is_folder(path):
        if not storage.glob(base, name):
            raise UserError(f"{path}: no such file or folder.")
        return base, {"train": {"files": name}}
    if storage.is_folder(storage.join(path, WORK)):
        raise UserError(f"The conversion into {path} did not finish. Run `tfpipe shard` again.")
    is_file = {n: each for n, each in storage.entries(path).items() if not n.startswith((".", "_"))}
    tables = [n for n in is_file if is_file[n] and format_of(n) not in (None, "txt")]
    folders = [name for name in is_file if not is_file[name]]
    if "train" in (by_split := _by_split(path, tables)):
        return path, {split: {"files": name} for split, name in by_split.items()}
    # As `seg_train` beside `seg_test`. Alone, such a name may be a class.
    is_split = len({*map(_split_named, folders)} - {None}) > 1
    named = [name for name in folders if is_split or name.lower() in SPLIT_FOLDERS]
    if "train" in (by_split := _by_split(path, named)):
        labels = [name for name in tables if "label" in name.lower()]
        if len(labels) == 1 and all(
            storage.entries(storage.join(path, by_split["train"])).values()
        ):
            return path, {"train": {"files": labels[0]}}
        return path, {split: _folder_source(path, name) for split, name in by_split.items()}
    if tables and not folders and not parts_in(path):
        if len(tables) > 1:
            raise UserError(f"{path} holds the tables {listing(tables)}. Name the one to train on.")
        return path, {"train": {"files": tables[0]}}
    return base, {"train": _folder_source(base, name)}


def _folder_source(base: str, name: str) -> dict[str, Any]:
    own = posixpath.basename(name)
    if [n for n in storage.entries(storage.join(base, name)) if n[0] not in "._"] == [own]:
        name = f"{name}/{own}"  # As an archive unpacks.
    return {"files" if parts_in(storage.join(base, name)) else "folder": name}


def _split_named(name: str) -> str | None:
    splits = {SPLIT_FOLDERS.get(word) for word in words_in(posixpath.basename(name))} - {None}
    return splits.pop() if len(splits) == 1 else None


def _by_split(folder: str, names: list[str]) -> dict[str, str]:
    """Of several candidates, such as test.csv and test_labels.csv, a split takes the plain one."""
    found = {}
    for split in ("train", "validation", "test"):
        own = [name for name in names if _split_named(name) == split]
        plain = (
            own if len(own) == 1 else [n for n in own if n.lower().split(".")[0] in SPLIT_FOLDERS]
        )
        if len(plain) == 1:
            found[split] = plain[0]
        elif own and split == "train" and not parts_in(folder):
            raise UserError(f"{folder} holds {listing(own)}. Name the one to train on.")
    return found
