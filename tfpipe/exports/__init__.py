"""A run's model in other forms, one file each."""

from tfpipe.plumbing import runtime

runtime.start_keras()
