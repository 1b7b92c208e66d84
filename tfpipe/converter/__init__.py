"""Sources -> shards. Nothing here imports TensorFlow."""
