"""A network's outputs for every row of a selection, exactly once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from tfpipe.backends.base import Backend
from tfpipe.backends.feed import Feed
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import open_stream
from tfpipe.models.network import Network
from tfpipe.prediction.viewing import Viewer, Viewing
from tfpipe.runs.run import Run
from tfpipe.tasks.base import Rows

# For each replica. A CPU is fastest when a batch's activations stay in its cache.
_CPU_TOKENS, _CPU_ROWS = 4096, 16
_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS = 16_384, 64
_UNCOMPILED_BUCKETS = 32
_OUTPUTS_PER_BATCH = 1 << 22


class Block(NamedTuple):
    outputs: np.ndarray
    """Followed by embeddings, if those were asked for."""
    rows: Rows
    """`row_id`, and the labels that were asked for."""


def batch_limits(backend: Backend, viewer: Viewer) -> tuple[int, int]:
    """For each replica: the token slots of a batch or, if the run reads no tokens, its rows."""
    tokens, rows = (_CPU_TOKENS, _CPU_ROWS)
    if backend.device != "CPU":
        tokens, rows = (_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS)
    return tokens // len(viewer.views), rows // len(viewer.views)


def finished_network(
    run: Run, backend: Backend, selection: Selection | None
) -> tuple[Network, Backend]:
    with backend.scope():
        network = run.network(selection)
    backend = network.run_on(backend)
    if not backend.compiles and backend.replicas == 1:
        network.hold_weights()
    return network, backend


class Pass:
    def __init__(
        self,
        run: Run,
        network: Network,
        backend: Backend,
        selection: Selection,
        labels: Sequence[str] = (),
        viewing: Viewing | None = None,
    ) -> None:
        """`labels` are further keys of the loader's batches, to return beside the outputs."""
        has_tokens = any(feature.has_length for feature in run.inputs)
        self._viewer = Viewer(run, network, viewing or Viewing())
        tokens, rows = batch_limits(backend, self._viewer)
        most_rows = max(1, _OUTPUTS_PER_BATCH // run.width)
        tokens = min(tokens, most_rows * max(selection.split.lengths[0], 1))
        stream = open_stream(
            selection,
            features=[*run.recipe.inputs, *labels],
            mix=selection.mix(),
            buckets="auto" if backend.compiles else _UNCOMPILED_BUCKETS,
            batch_size=None if has_tokens else rows * backend.replicas,
            batch_tokens=tokens * backend.replicas if has_tokens else None,
            replicas=backend.replicas,
            randomness=Randomness(0, shuffle=False),
        )
        self.feed = Feed(stream, run.recipe.inputs, labels, backend.replicas)
        self.forward = backend.forward(self._viewer, network.model.weights, self.feed)
        self._rows, self._is_shown = selection.rows, backend.is_chief

    @classmethod
    def of_finished(
        cls,
        run: Run,
        backend: Backend,
        selection: Selection,
        labels: Sequence[str],
        viewing: Viewing,
    ) -> "Pass":
        return cls(run, *finished_network(run, backend, selection), selection, labels, viewing)

    def __iter__(self) -> Iterator[Block]:
        """A batch at a time, without filler."""
        hidden = None if self._is_shown else True
        with tqdm(
            desc="predicting", total=self._rows, unit=" rows", disable=hidden, leave=False
        ) as bar:
            for outputs, rows in self.forward():
                is_real = rows["row_id"] >= 0
                bar.update(int(is_real.sum()))
                yield Block(
                    self._viewer.merge(outputs[is_real]),
                    {key: each[is_real] for key, each in rows.items()},
                )
