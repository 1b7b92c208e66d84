"""`tfpipe.Predictor`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from tfpipe.plumbing import runtime, storage
from tfpipe.plumbing.arguments import Names, Runs, RunWeights, checked

if TYPE_CHECKING:
    import pandas as pd


class Predictor:
    """A run, or the average of several, loaded once. Threads may share it.

    It takes a DataFrame, a dict of columns, a list of rows, or one row. A row is a text, a picture
    (a path, a file's bytes, a Pillow image or uint8 pixels), a tuple of columns, or a dict.
    """

    @checked
    def __init__(
        self,
        runs: Runs,
        *,
        run_weights: RunWeights = None,
        tta: Names = None,
        data_dir: storage.PathLike | None = None,
        backend: str = "auto",
        precision: str = "auto",
    ) -> None:
        runtime.start_keras(backend)
        from tfpipe.prediction.loaded import Ensemble

        self._ensemble = Ensemble(runs, run_weights, tta, data_dir, precision)

    def __call__(self, data: Any) -> "pd.DataFrame":
        """What `tfpipe.predict` gives for these rows."""
        return self._ensemble.predict(data)

    def embed(self, data: Any) -> np.ndarray:
        """Float32 `[rows, width]`: what the model's head reads of each row."""
        return self._ensemble.embed(data)
