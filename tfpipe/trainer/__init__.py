"""Strategy, loop, metrics, run folder, prediction and export."""

from tfpipe import runtime

runtime.import_tensorflow(runtime.accelerator_environment())
