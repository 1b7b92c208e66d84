"""Outputs of finished runs: predictions and scores."""
