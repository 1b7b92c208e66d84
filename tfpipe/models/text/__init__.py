"""The text encoder, and transformers' checkpoints of it."""
