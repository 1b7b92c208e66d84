"""TensorBoard's events and profiles."""

import tensorflow as tf

from tfpipe.backends import base

_SCALAR = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})


class Logs(base.Logs):
    """Does nothing on a worker other than the chief."""

    def __init__(self, folder: str, is_chief: bool) -> None:
        self._folder, self._is_chief, self._is_profiling = folder, is_chief, False
        self._writer = (
            tf.summary.create_file_writer(folder) if is_chief else tf.summary.create_noop_writer()
        )

    def write(self, update: int, values: dict[str, float]) -> None:
        with self._writer.as_default(update):
            for name, value in values.items():
                tf.summary.write(name, value, metadata=_SCALAR)

    def profile(self, is_on: bool) -> None:
        if self._is_chief and is_on != self._is_profiling:
            self._is_profiling = is_on
            if is_on:
                tf.profiler.experimental.start(self._folder)
            else:
                tf.profiler.experimental.stop()

    def close(self) -> None:
        self.profile(False)
        self._writer.close()
