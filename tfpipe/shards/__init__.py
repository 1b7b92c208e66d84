"""The format on disk: records, index and manifest. Nothing here imports TensorFlow."""
