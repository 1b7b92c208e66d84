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
from tfpipe.runs.run import Run
from tfpipe.tasks.base import Rows

# For each replica. A CPU is fastest when a batch's activations stay in its cache.
_CPU_TOKENS, _CPU_ROWS = 2048, 16
_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS = 16_384, 64
_UNCOMPILED_BUCKETS = 32
_OUTPUTS_PER_BATCH = 1 << 22


class Block(NamedTuple):
    outputs: np.ndarray
    rows: Rows
    """`row_id`, and the labels that were asked for."""


class Pass:
    def __init__(
        self,
        run: Run,
        network: Network,
        backend: Backend,
        selection: Selection,
        labels: Sequence[str] = (),
    ) -> None:
        """`labels` are further keys of the loader's batches, to return beside the outputs."""
        has_tokens = any(feature.has_length for feature in run.inputs)
        tokens, rows = (_CPU_TOKENS, _CPU_ROWS)
        if backend.device != "CPU":
            tokens, rows = (_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS)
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
        self.forward = backend.forward(network, network.model.weights, self.feed)
        self._rows, self._is_shown = selection.rows, backend.is_chief

    @classmethod
    def of_finished(
        cls, run: Run, backend: Backend, selection: Selection, labels: Sequence[str] = ()
    ) -> "Pass":
        with backend.scope():
            network = run.network(selection)
        return cls(run, network, network.run_on(backend), selection, labels)

    def __iter__(self) -> Iterator[Block]:
        """A batch at a time, without filler."""
        hidden = None if self._is_shown else True
        with tqdm(
            desc="predicting", total=self._rows, unit=" rows", disable=hidden, leave=False
        ) as bar:
            for outputs, rows in self.forward():
                is_real = rows["row_id"] >= 0
                bar.update(int(is_real.sum()))
                yield Block(outputs[is_real], {key: each[is_real] for key, each in rows.items()})
