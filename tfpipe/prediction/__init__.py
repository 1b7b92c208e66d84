"""Outputs of finished runs: predictions and scores."""

from tfpipe.plumbing import runtime

runtime.import_tensorflow(runtime.accelerator_environment())
