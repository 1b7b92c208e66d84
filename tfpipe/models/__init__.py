"""Keras models, and checkpoints in and out. Importing this registers the layers with Keras."""

from tfpipe.plumbing import runtime

runtime.start_keras()

from tfpipe.models import registry  # noqa: E402

__all__ = ["registry"]
