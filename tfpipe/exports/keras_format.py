"""The Keras model, as a file or as it is."""

import os

import keras

from tfpipe.models.keras_file import KERAS_FILE
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import checked
from tfpipe.runs.run import Run


def write(run: Run, folder: str) -> None:
    run.network().model.save(os.path.join(folder, KERAS_FILE))


@checked
def load_model(run: storage.PathLike) -> keras.Model:
    """A run's Keras model, in float32. It takes what the loader gives, and returns its outputs."""
    return Run.open(run).network().model
