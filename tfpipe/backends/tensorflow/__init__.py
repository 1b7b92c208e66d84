"""TensorFlow's strategies, tf.data feed and CPU kernels."""

from tfpipe.plumbing import runtime

runtime.start_keras("tensorflow")
