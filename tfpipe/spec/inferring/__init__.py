"""A table or folder -> the spec that a careful user would write. No TensorFlow is imported."""
