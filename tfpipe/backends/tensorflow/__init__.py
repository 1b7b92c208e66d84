"""TensorFlow's strategies, tf.data feed and CPU kernels."""

from tfpipe.plumbing import runtime

runtime.import_tensorflow(runtime.accelerator_environment())
