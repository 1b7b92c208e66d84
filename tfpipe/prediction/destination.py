"""Where predictions may be written: never over what they are made from."""

import fnmatch
import os
import posixpath
import stat
from contextlib import suppress
from typing import Any

from tfpipe.converter.inputs import format_of
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError
from tfpipe.prediction import formats
from tfpipe.prediction.inputs import Inputs
from tfpipe.prediction.table import Table
from tfpipe.runs.learnt import sources_of
from tfpipe.runs.run import RUN, Run
from tfpipe.shards.manifest import MANIFEST

_BYTES_LOOKED_AT = 4096
_DEEPEST_STORED_FILE = 3


class Destination:
    def __init__(self, output: storage.PathLike) -> None:
        self.path = storage.absolute(output)
        self._is_stream, self._is_parquet = False, format_of(self.path) == "parquet"
        if not storage.is_remote(self.path):
            with suppress(FileNotFoundError):
                mode = os.stat(self.path).st_mode
                self._is_stream = stat.S_ISCHR(mode) or stat.S_ISFIFO(mode)
            if not self._is_stream:
                self.path = os.path.realpath(self.path)

    @property
    def nearby(self) -> str | None:
        """A folder on the same disk. The system's temporary one is often small, or in memory."""
        if storage.is_remote(self.path) or self._is_stream:
            return None
        folder = os.path.dirname(self.path)
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)
        return folder

    def check(self, data: Inputs, run: Run, columns: list[str], sample: str | None) -> None:
        is_sample = sample and self.path in (sample, os.path.realpath(sample))
        if reason := "is the sample" if is_sample else self._objection(data, run, columns):
            raise UserError(f"{self.path} {reason}. Give a new file for the predictions.")

    def _objection(self, data: Inputs, run: Run, columns: list[str]) -> str | None:
        if self._is_stream or not storage.exists(self.path):
            return None
        if not storage.info(self.path).is_file:
            return "is a folder or a device"
        is_local = os.path.exists(data.path) and not storage.is_remote(self.path)
        if self.path == data.path or (is_local and os.path.samefile(self.path, data.path)):
            return "is the input"
        with storage.open_file(self.path) as file:
            start = file.read(_BYTES_LOOKED_AT)
            if start.startswith(b"PAR1") and formats.is_parquet_of_predictions(file):
                return None
        table, trained_on = (
            Inputs(self.path, None, None, []),
            sources_of(run.spec, run.recipe.train_split),
        )
        if any(
            fnmatch.fnmatch(posixpath.basename(self.path), name) for name in trained_on
        ) and table.has_inputs_of(run):
            return "holds the run's training data"
        if not start or start.startswith(f"{','.join(columns)}\r\n".encode()[:_BYTES_LOOKED_AT]):
            return None
        if b"\0" in start:
            return "holds no earlier predictions"
        folder = self.path
        for _ in range(_DEEPEST_STORED_FILE * (not self.path.lower().endswith(".csv"))):
            folder = posixpath.dirname(folder)
            if any(storage.exists(storage.join(folder, name)) for name in (MANIFEST, RUN)):
                return f"belongs to the shards or the run in {folder}"
        if not {*run.columns} <= {*columns} and table.has_inputs_of(run):
            return "holds data of the kind that the run reads"
        return None

    def write(self, table: Table, scratch: str) -> None:
        if self._is_stream:
            opened: Any = open(self.path, "wb")  # noqa: SIM115
        else:
            opened = storage.create(self.path, durable=True, staging=self.nearby and scratch)
        with opened as file:
            (formats.write_parquet if self._is_parquet else formats.write_csv)(table, file)
