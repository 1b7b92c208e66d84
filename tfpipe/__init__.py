"""Shard, balance and train on large, imbalanced data with Keras, on TensorFlow or JAX.

Each public name is imported on first use, so that converting never waits for TensorFlow and
loading never waits for the trainer.
"""

from importlib import import_module
from typing import Any

from tfpipe.plumbing import runtime
from tfpipe.plumbing.errors import UserError

__version__ = "0.2.0"

_HOMES = {
    "Balance": "tfpipe.loader.balance",
    "Predictor": "tfpipe.prediction.predictor",
    "Vocabulary": "tfpipe.shards.vocabulary",
    "adopt": "tfpipe.converter.adoption",
    "bucket": "tfpipe.loader.operators",
    "demo": "tfpipe.showcase",
    "evaluate": "tfpipe.prediction.starting",
    "export": "tfpipe.exports.exporting",
    "init": "tfpipe.spec.inferring.initializing",
    "inspect": "tfpipe.inspection.report",
    "load": "tfpipe.loader.loading",
    "load_model": "tfpipe.exports.keras_format",
    "predict": "tfpipe.prediction.starting",
    "rebalance": "tfpipe.loader.operators",
    "shard": "tfpipe.converter.conversion",
    "train": "tfpipe.training.starting",
    "verify": "tfpipe.shards.verification",
}
__all__ = ["UserError"]
__all__ += _HOMES

runtime.bound_gcs_reads()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tfpipe' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted(__all__)
