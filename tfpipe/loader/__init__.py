"""Shards -> tf.data. No model code, and no transformers."""

from tfpipe.plumbing import runtime

runtime.import_tensorflow({})
