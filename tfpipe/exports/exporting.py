"""`tfpipe export`."""

import subprocess
import sys

import keras

from tfpipe.exports import keras_format, onnx_format, saved_model, transformers_format
from tfpipe.plumbing import folders, runtime, storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.plumbing.memory import releasing_memory
from tfpipe.runs.run import Run

FORMATS = {
    "saved-model": saved_model.write,
    "onnx": onnx_format.write,
    "keras": keras_format.write,
    "transformers": transformers_format.write,
}
"""Each writes a run into a local folder."""


@checked
@releasing_memory
def export(run: storage.PathLike, output: storage.PathLike, *, format: str) -> None:
    """Writes the run's model into the new or empty folder `output`."""
    check_choice("format", format, FORMATS)
    opened = Run.open(run)
    if format in runtime.MADE_BY_TENSORFLOW and keras.backend.backend() != "tensorflow":
        return _in_a_new_process(opened.folder, storage.absolute(output), format)
    with folders.new_folder(storage.absolute(output), "the export") as folder:
        FORMATS[format](opened, folder)


def _in_a_new_process(run: str, output: str, format: str) -> None:
    """This process's Keras cannot make a graph of TensorFlow's."""
    command = [sys.executable, "-m", "tfpipe", "export", run, f"--format={format}", "-o", output]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise UserError(done.stderr.strip().removeprefix("tfpipe: "))
