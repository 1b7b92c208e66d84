"""The run folder: its recipe, record of learnt rows, and checkpoints."""
