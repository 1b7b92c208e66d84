"""Generous bounds on options, so that a slip of the keyboard is refused at once."""

SEED = 2**32 - 1
EPOCHS = 100_000
STEPS = 10**9
BATCH_ROWS = 1 << 20
BATCH_TOKENS = 1 << 28
ROW_VALUES = 1 << 26
"""Token ids or numbers in one row's feature."""
FOLDS = 10_000
PROCESSES = 4096
HOSTS = 1 << 15
