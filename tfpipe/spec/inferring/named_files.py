"""Find the files that a column's names or ids stand for."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator

from tfpipe.converter.readers.folder import TEXT_TYPES
from tfpipe.features.picture import PICTURE_TYPES
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.spec.inferring.columns import words_in

_CELLS_TRIED = 15
_PATH = re.compile(rb"(gs://.*\.\w{3,4})|[^\x00-\x1f:]{1,200}")


def locate(base: str, cells: list[str], split: str) -> tuple[str, str] | None:
    """What goes before and after a cell to make its file's path. A few files may be missing."""
    tried = [cell.replace("\\", "/") for cell in cells[:: 1 + len(cells) // _CELLS_TRIED]]
    if not (tried and all(_PATH.fullmatch(cell.encode(errors="replace")) for cell in tried)):
        return None
    has_suffix = posixpath.splitext(tried[0])[1].lower() in (*PICTURE_TYPES, *TEXT_TYPES)
    suffixes = [""] if has_suffix else [*PICTURE_TYPES, *map(str.upper, PICTURE_TYPES)]
    catalog = storage.Catalog()
    found: dict[int, tuple[str, str]] = {}
    for folder in _folders(base, split, has_suffix):
        for suffix in suffixes:
            paths = [storage.join(base, folder + cell + suffix) for cell in tried]
            is_there = [stamp is not None for stamp in catalog.stamps(paths)]
            if all(is_there):
                return folder, suffix
            found |= {
                n: (folder, suffix) for n, there in enumerate(is_there) if there and n not in found
            }
    if 2 * len(found) <= len(tried):
        return None
    if len(places := Counter(found.values())) > 1:
        raise UserError(
            f"The files that the table names lie in several places: "
            f"{listing(f'{folder}*{suffix}' for folder, suffix in places)}. "
            "Put them in one, with one ending, or give the table a column of their paths."
        )
    return next(iter(places))


def _folders(base: str, split: str, may_be_paths: bool) -> Iterator[str]:
    """The likeliest first."""

    def folders_in(folder: str) -> list[str]:
        is_file = storage.entries(storage.join(base, folder))
        return [f"{folder}{n}/" for n in is_file if not (is_file[n] or n.startswith("."))]

    def is_likely(folder: str) -> bool:
        return any(word.startswith((split[:3], "im", "jp", "png")) for word in words_in(folder))

    if may_be_paths:
        yield ""
    outer = folders_in("")
    folders = [*outer, *(inner for each in outer if is_likely(each) for inner in folders_in(each))]
    yield from sorted([*folders, ""], key=lambda name: split[:3] not in name.lower())
