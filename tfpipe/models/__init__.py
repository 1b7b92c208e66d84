"""Keras models, and checkpoints in and out. Importing this registers the layers with Keras."""

from tfpipe.plumbing import runtime

runtime.import_tensorflow(runtime.accelerator_environment())

from tfpipe.models import registry  # noqa: E402

__all__ = ["registry"]
