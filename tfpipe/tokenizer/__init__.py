"""Text -> token ids, equal to transformers' own, in bulk."""
