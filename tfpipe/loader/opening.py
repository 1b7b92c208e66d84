"""A folder of shards, held to the manifest that it had when it was opened."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Self

import tensorflow as tf

from tfpipe.loader.records import UNREADABLE
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards.manifest import MANIFEST, File, Manifest
from tfpipe.shards.verification import size_problem


@dataclass(frozen=True)
class Shards:
    folder: str
    manifest: Manifest
    manifest_bytes: bytes

    @classmethod
    def open(cls, shards: storage.PathLike) -> Self:
        if not storage.is_streamable(folder := storage.absolute(shards)):
            raise UserError(
                f"TensorFlow reads only disks and gs://. Copy {folder} to one of those."
            )
        content = Manifest.read_bytes(folder)
        return cls(folder, Manifest.parse(content, storage.join(folder, MANIFEST)), content)

    def path(self, name: str) -> str:
        return storage.join(self.folder, name)

    def read(self, name: str) -> bytes:
        """One of the manifest's `files`."""
        with suppress(FileNotFoundError):
            content, file = storage.read(self.path(name)), self.manifest.file(name)
            if file and hashlib.sha256(content).hexdigest() == file.sha256:
                return content
        raise self.blame(self.path(name))

    def check_unchanged(self) -> None:
        with suppress(FileNotFoundError):
            if storage.read(self.path(MANIFEST)) == self.manifest_bytes:
                return
        raise UserError(
            f"The shards in {self.folder} were converted again, or removed, while they were being "
            "read. Start again on the new ones, or convert into another folder next time."
        ) from None

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """A stream can only name the file that stopped it. This finds out why."""
        try:
            yield
        except tf.errors.OpError as error:
            found = re.search(rf"{re.escape(UNREADABLE)}\] \[(.*)\]", error.message)
            if found or self.folder in error.message:
                self.check_unchanged()
            if found:
                raise self.blame(found[1]) from None
            raise

    def blame(self, path: str) -> Exception:
        """The reason why a file did not read as the manifest describes it."""
        self.check_unchanged()
        if not storage.exists(path):
            return UserError(f"{path} is missing. Restore it, or convert the data again.")
        listed = {self.path(file.path): file.sha256 for file in self.manifest.all_files()}
        if listed.get(path) == storage.sha256(path):
            return OSError(f"A read of {path} failed, though the file is whole. Try again.")
        return UserError(f"This file is damaged, or was replaced (see `tfpipe verify`): {path}")

    def check_sizes(self, files: list[File]) -> None:
        """A missing or cut file would otherwise show only when the stream reaches it."""
        paths = [self.path(file.path) for file in files]
        problems = map(size_problem, paths, storage.Catalog().sizes(paths), files)
        if found := next(filter(None, problems), None):
            self.check_unchanged()
            raise UserError(f"{found} Restore it, or convert the data again.")
