"""What is asked of a network for a row: the mean over views of its pictures, and its embedding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import keras
import numpy as np
from keras import ops

from tfpipe.features.picture import Picture
from tfpipe.models.network import Network
from tfpipe.plumbing.errors import UserError, check_choice
from tfpipe.recipe import is_none, split_names
from tfpipe.runs.run import Run
from tfpipe.tasks import outputs_for, predictions

# A view is a set of these. Those of several changes combine by exclusive or.
_COLUMNS_FLIPPED, _ROWS_FLIPPED, _TRANSPOSED = 1, 2, 4
_VIEWS = {
    "flip": (0, _COLUMNS_FLIPPED),
    "flip_vertical": (0, _ROWS_FLIPPED),
    "rotate": (
        0,
        _TRANSPOSED | _ROWS_FLIPPED,
        _ROWS_FLIPPED | _COLUMNS_FLIPPED,
        _TRANSPOSED | _COLUMNS_FLIPPED,
    ),
}


@dataclass(frozen=True)
class Viewing:
    views: tuple[int, ...] = (0,)
    embeds: bool = False

    @classmethod
    def of(cls, runs: list[Run], tta: str | Sequence[str] | None, embeds: bool = False) -> Self:
        names = split_names(tta) if isinstance(tta, str) else list(tta or ())
        pictures = [each for run in runs for each in run.inputs if isinstance(each, Picture)]
        views = {0}
        for name in () if is_none(tuple(names)) else map(str.lower, names):
            check_choice("change in `tta`:", name, _VIEWS)
            if not pictures:
                raise UserError("`tta` changes pictures, but no run reads any. Leave it out.")
            if name == "rotate" and any(each.shape[0] != each.shape[1] for each in pictures):
                raise UserError("`rotate` needs a square `size` or `crop`.")
            views = {view ^ change for view in views for change in _VIEWS[name]}
        return cls(tuple(sorted(views)), embeds)


class Viewer:
    """A network that gives all views of a row side by side, and `merge`, which averages them."""

    def __init__(self, run: Run, network: Network, viewing: Viewing) -> None:
        self._run, self._network, self._embeds = run, network, viewing.embeds
        self._pictures = [each.name for each in run.inputs if isinstance(each, Picture)]
        self.views = viewing.views if self._pictures else (0,)

    def __call__(self, features: dict[str, Any]) -> Any:
        count = len(self.views)
        if count > 1:
            features = {
                name: ops.concatenate([_view(values, view) for view in self.views])
                if name in self._pictures
                else keras.tree.map_structure(lambda each: ops.concatenate([each] * count), values)
                for name, values in features.items()
            }
        if self._embeds:
            found = ops.concatenate(self._network.outputs_and_embeddings(features), axis=1)
        else:
            found = self._network(features)
        return ops.concatenate(ops.split(found, count), axis=1) if count > 1 else found

    def merge(self, found: np.ndarray) -> np.ndarray:
        """Outputs, and then any embedding."""
        if len(self.views) == 1:
            return found
        tasks, width = self._run.tasks, self._run.width
        views = np.split(found, len(self.views), axis=1)
        mean = np.mean([predictions(tasks, each) for each in views], axis=0)
        return np.hstack([outputs_for(tasks, mean), np.mean(views, axis=0)[:, width:]])


def _view(pixels: Any, view: int) -> Any:
    pixels = ops.swapaxes(pixels, 1, 2) if view & _TRANSPOSED else pixels
    pixels = ops.flip(pixels, 1) if view & _ROWS_FLIPPED else pixels
    return ops.flip(pixels, 2) if view & _COLUMNS_FLIPPED else pixels
