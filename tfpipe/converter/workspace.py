"""The output folder: one conversion at a time, and an old dataset whole until the new one is.

A conversion works below `.tfpipe-work/FINGERPRINT/`, builds the whole dataset in `staged/` there,
and only then swaps it in. Every step of the swap can be repeated, so a rerun finishes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tfpipe import locking, storage
from tfpipe.errors import UserError, listing
from tfpipe.shards.manifest import MANIFEST, Manifest

WORK = ".tfpipe-work"
FINGERPRINT = ".tfpipe-fingerprint"


@dataclass(frozen=True)
class Workspace:
    folder: str
    fingerprint: str

    @property
    def work(self) -> str:
        return storage.join(self.folder, f"{WORK}/{self.fingerprint}")

    @property
    def staged(self) -> str:
        return storage.join(self.work, "staged")

    def is_done(self, current: Manifest) -> bool:
        stamp = storage.join(self.folder, FINGERPRINT)
        return (
            storage.exists(stamp)
            and storage.read(stamp).decode() == self.fingerprint
            and all(
                storage.info(storage.join(self.folder, file.path)).size == file.bytes
                for file in current.all_files()
            )
        )

    def drop_other_work(self) -> None:
        root = storage.join(self.folder, WORK)
        for name in storage.entries(root).keys() - {self.fingerprint}:
            storage.remove(storage.join(root, name))

    def publish(self, manifest: Manifest) -> None:
        current = current_manifest(self.folder)
        ours = {file.path for file in current.all_files()} if current else set()
        for name in {file.path for file in manifest.all_files() if not file.is_adopted} - ours:
            if storage.exists(taken := storage.join(self.folder, name)):
                raise UserError(f"{taken} is in the way, and is not tfpipe's. Move it away.")
        storage.write(storage.join(self.staged, FINGERPRINT), self.fingerprint.encode())
        storage.write(storage.join(self.staged, MANIFEST), manifest.to_json())
        if current:  # The old dataset goes next, so the new one must be on the disk.
            for name in storage.files_below(self.staged):
                storage.sync(storage.join(self.staged, name))
        self.swap()

    def swap(self) -> None:
        retired = storage.join(self.work, MANIFEST)
        if storage.exists(storage.join(self.folder, MANIFEST)):
            storage.move(storage.join(self.folder, MANIFEST), retired)
        if storage.exists(retired):
            listed = {file.path for file in Manifest.read(self.work).all_files()}
            # Matched against the folder, so that no manifest can name a file outside it.
            present = storage.entries(self.folder, recursive=True)
            for name in listed.intersection(name for name in present if present[name].is_file):
                storage.remove(storage.join(self.folder, name))
            storage.remove(retired)
        names = [name for name in storage.files_below(self.staged) if not storage.is_partial(name)]
        for name in sorted(names, key=lambda name: name == MANIFEST):
            storage.move(storage.join(self.staged, name), storage.join(self.folder, name))
        discard_work(self.folder)


def discard_work(folder: str) -> None:
    storage.remove(storage.join(folder, WORK))


def current_manifest(folder: str) -> Manifest | None:
    return Manifest.read(folder) if storage.exists(storage.join(folder, MANIFEST)) else None


def _unfinished_swap(folder: str) -> Workspace | None:
    spaces = (Workspace(folder, name) for name in storage.entries(storage.join(folder, WORK)))
    return next((s for s in spaces if storage.exists(storage.join(s.staged, MANIFEST))), None)


def _check_is_ours(folder: str) -> None:
    if storage.info(folder).is_file:
        raise UserError(f"{folder} is a file. Give a new or empty folder for the shards.")
    others = [name for name in storage.entries(folder) if not name.startswith(".")]
    if others and not _unfinished_swap(folder) and not current_manifest(folder):
        raise UserError(
            f"{folder} holds other files ({listing(others, 3)}). "
            "Give a new or empty folder for the shards."
        )


@contextmanager
def claim(folder: str) -> Iterator[None]:
    _check_is_ours(folder)
    with locking.exclusive(folder, "conversion"):
        if space := _unfinished_swap(folder):
            space.swap()
        yield
