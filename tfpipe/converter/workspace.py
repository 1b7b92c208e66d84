"""The output folder: one conversion at a time, and an old dataset whole until the new one is.

A conversion works below `.tfpipe-work/FINGERPRINT/`, builds the whole dataset in `staged/` there,
and only then swaps it in. Every step of the swap can be repeated, so a rerun finishes it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tfpipe.plumbing import folders, locking, storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import MANIFEST, Manifest

WORK = ".tfpipe-work"
FINGERPRINT = ".tfpipe-fingerprint"


@dataclass(frozen=True)
class Workspace:
    folder: str
    fingerprint: str
    scratch: str | None = None
    """A local folder to work in, for a small first conversion into a bucket."""

    @property
    def _own(self) -> str:
        return storage.join(self.folder, f"{WORK}/{self.fingerprint}")

    @property
    def work(self) -> str:
        return self.scratch or self._own

    @property
    def staged(self) -> str:
        return storage.join(self.work, "staged")

    @property
    def _retired(self) -> str:
        """A manifest of files in the folder that are tfpipe's, but belong to no dataset."""
        return storage.join(self._own, MANIFEST)

    def is_done(self, current: Manifest) -> bool:
        stamp, files = storage.join(self.folder, FINGERPRINT), current.all_files()
        return (
            storage.exists(stamp)
            and storage.read(stamp).decode() == self.fingerprint
            and storage.Catalog().sizes([storage.join(self.folder, file.path) for file in files])
            == [file.bytes for file in files]
        )

    def drop_other_work(self) -> None:
        root = storage.join(self.folder, WORK)
        for name in storage.entries(root).keys() - {self.fingerprint}:
            storage.remove(storage.join(root, name))

    def publish(self, manifest: Manifest, current: Manifest | None) -> None:
        taken = sorted(
            (_own_files(manifest) - _own_files(current)) & {*storage.files_in(self.folder)}
        )
        if taken:
            path = storage.join(self.folder, taken[0])
            raise UserError(f"{path} is in the way, and is not tfpipe's. Move it away.")
        storage.write(storage.join(self.staged, FINGERPRINT), self.fingerprint.encode())
        storage.write(storage.join(self.staged, MANIFEST), manifest.to_json())
        if current:  # The old dataset goes next, so the new one must be on the disk.
            for name in storage.files_below(self.staged):
                storage.sync(storage.join(self.staged, name))
        if self.scratch:  # A rerun could not finish this swap, so it must be able to undo it.
            storage.write(self._retired, manifest.to_json())
        self._swap(manifest, current)

    def recover(self) -> None:
        """Finishes or undoes a swap that was cut short."""
        current = current_manifest(self.folder)
        if storage.exists(storage.join(self.staged, MANIFEST)):
            coming = Manifest.read(self.staged)
            self._clear_retired(coming)
            self._swap(coming, current)
        elif not current:
            self._clear_retired(None)

    def _swap(self, coming: Manifest, current: Manifest | None) -> None:
        if current:
            storage.move(storage.join(self.folder, MANIFEST), self._retired)
            self._clear_retired(coming)

        def bring(name: str) -> None:
            storage.move(storage.join(self.staged, name), storage.join(self.folder, name))

        names = {*storage.files_below(self.staged)} & {FINGERPRINT, *_own_files(coming)}
        list(storage.at_once(bring, sorted(names), self.folder))
        bring(MANIFEST)
        discard_work(self.folder)

    def _clear_retired(self, coming: Manifest | None) -> None:
        if storage.exists(self._retired):
            names = _own_files(Manifest.read(self._own)) - _own_files(coming)
            # Matched against the folder, so that no manifest can name a file outside it.
            names &= storage.files_in(self.folder).keys()
            storage.remove_files(storage.join(self.folder, name) for name in names)
            storage.remove_files([self._retired])


def _own_files(manifest: Manifest | None) -> set[str]:
    return (
        {file.path for file in manifest.all_files() if not file.is_adopted} if manifest else set()
    )


def discard_work(folder: str) -> None:
    storage.remove(storage.join(folder, WORK))


def current_manifest(folder: str) -> Manifest | None:
    return Manifest.read(folder) if storage.exists(storage.join(folder, MANIFEST)) else None


def _check_is_ours(folder: str) -> None:
    if storage.info(folder).is_file:
        raise UserError(f"{folder} is a file. Give a new or empty folder for the shards.")
    others = [name for name in storage.entries(folder) if not name.startswith(".")]
    if others and not current_manifest(folder):
        work = storage.files_below(storage.join(folder, WORK))
        if not any(name.endswith(f"/{MANIFEST}") for name in work):
            raise folders.occupied(folder, others, "the shards")


def check_is_loadable(folder: str) -> None:
    if not storage.is_streamable(folder):
        raise UserError(
            f"Shards in {folder} could not be loaded: TensorFlow reads only disks and gs://. "
            "Write them to one of those. The source data may stay where it is."
        )


@contextmanager
def claim(folder: str) -> Iterator[locking.Check]:
    _check_is_ours(folder)
    with locking.exclusive(folder, "conversion") as check_is_held:
        for name in storage.entries(storage.join(folder, WORK)):
            Workspace(folder, name).recover()
        yield check_is_held
