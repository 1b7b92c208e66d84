"""A run's model in other forms, one file each."""

from tfpipe.plumbing import runtime

runtime.import_tensorflow(runtime.accelerator_environment())
