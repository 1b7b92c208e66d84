"""TensorBoard's events and profiles."""

from contextlib import ExitStack

import tensorflow as tf

from tfpipe.backends.base import Backend

_SCALAR = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


class Logs:
    """Does nothing on a worker other than the chief."""

    def __init__(self, folder: str, backend: Backend) -> None:
        self._folder, self._backend, self._is_profiling = folder, backend, False
        self._profile = ExitStack()
        self._writer = (
            tf.summary.create_file_writer(folder)
            if backend.is_chief
            else tf.summary.create_noop_writer()
        )

    def write(self, update: int, values: dict[str, float]) -> None:
        with self._writer.as_default(update):
            for name, value in values.items():
                tf.summary.write(name, value, metadata=_SCALAR)

    def profile(self, is_on: bool) -> None:
        if self._backend.is_chief and is_on != self._is_profiling:
            self._is_profiling = is_on
            if is_on:
                self._profile.enter_context(self._backend.profiling(self._folder))
            else:
                self._profile.close()

    def close(self) -> None:
        self._profile.close()
        self._writer.close()
