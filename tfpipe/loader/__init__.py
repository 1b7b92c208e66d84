"""Shards -> tf.data. No model code, and no transformers."""

from tfpipe import runtime

runtime.import_tensorflow({})
