"""Run a model over every row of a selection, exactly once, on all replicas."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import tensorflow as tf
from tqdm import tqdm

from tfpipe.features.tokens import Sequence as TokenSequence
from tfpipe.loader.batching import Shape
from tfpipe.loader.drawing import Randomness
from tfpipe.loader.selection import Selection
from tfpipe.loader.stream import open_stream
from tfpipe.models.network import Network
from tfpipe.trainer.feed import Feed, make_static
from tfpipe.trainer.hardware import Hardware
from tfpipe.trainer.run import Run

# For each replica. A CPU is fastest when a batch's activations stay in its cache.
_CPU_TOKENS, _CPU_ROWS = 2048, 16
_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS = 16_384, 64
_UNCOMPILED_BUCKETS = 32
_STEPS_AHEAD = 8
_LOGITS_PER_BATCH = 1 << 22
# One batch leaves cores idle between its matrix products. Two give a quarter more rows a second.
_CPU_BATCHES_AT_ONCE = 2


def _run_ahead(items: Iterator, count: int) -> Iterator:
    pending = deque(itertools.islice(items, count))
    while pending:
        pending.extend(itertools.islice(items, 1))
        yield pending.popleft()


class Predictor:
    def __init__(
        self,
        run: Run,
        network: Network,
        hardware: Hardware,
        selection: Selection,
        labels: Sequence[str] = (),
    ) -> None:
        """`labels` are further features to return beside the logits."""
        inputs = run.config["inputs"]
        has_tokens = any(isinstance(feature, TokenSequence) for feature in run.inputs)
        tokens, rows = (_CPU_TOKENS, _CPU_ROWS)
        if hardware.device != "CPU":
            tokens, rows = (_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS)
        most_rows = max(1, _LOGITS_PER_BATCH // len(run.task.classes))
        tokens = min(tokens, most_rows * max(selection.split.lengths[0], 1))
        stream = open_stream(
            selection,
            features=[*inputs, *labels],
            mix=selection.mix(),
            buckets="auto" if hardware.compiles else _UNCOMPILED_BUCKETS,
            batch_size=None if has_tokens else rows * hardware.replicas,
            batch_tokens=tokens * hardware.replicas if has_tokens else None,
            replicas=hardware.replicas,
            randomness=Randomness(0, shuffle=False),
        )

        def prepare(batch: dict[str, Any]) -> dict[str, Any]:
            kept = {name: batch[name] for name in labels}
            kept["row_id"] = tf.cast(batch["row_id"], tf.int32)
            return {"inputs": network.prepare({n: batch[n] for n in inputs}), "kept": kept}

        self.feed = Feed(stream, hardware, prepare)
        self.step = tf.function(self._step, autograph=False)
        self._traced_forward = tf.function(self._forward, autograph=False)
        self._model, self._hardware, self._rows = network.model, hardware, selection.rows
        self._rested: Any = None
        """The stream, if it stands at the start of a pass. Opening one takes over half a second."""

    def __iter__(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Logits, and `row_id` with the labels, a batch at a time and without filler."""
        on_one_cpu = self._hardware.name == "single" and self._hardware.device == "CPU"
        batches, self._rested = self._rested or self.feed.iterator(0), None
        hidden = None if self._hardware.is_chief else True
        with tqdm(
            desc="predicting", total=self._rows, unit=" rows", disable=hidden, leave=False
        ) as bar:
            for outputs in (self._from_threads if on_one_cpu else self._from_replicas)(batches):
                logits, kept = tf.nest.map_structure(np.asarray, outputs)
                is_real = kept["row_id"] >= 0
                bar.update(int(is_real.sum()))
                yield logits[is_real], {name: values[is_real] for name, values in kept.items()}
        self._rested = batches

    def _from_replicas(self, batches: Any) -> Iterator:
        shapes = itertools.islice(self.feed.shapes(0), self.feed.steps_in(0))
        # Results are fetched some steps late, so that the devices never wait for the host.
        return _run_ahead((self.step(batches, shape) for shape in shapes), _STEPS_AHEAD)

    def _from_threads(self, batches: Any) -> Iterator:
        forward = self._traced_forward.get_concrete_function(batches.element_spec)

        def one_epoch() -> Iterator:
            seen = 0
            while seen < self._rows:
                yield (batch := next(batches))
                seen += int(np.count_nonzero(batch["kept"]["row_id"].numpy() >= 0))

        with ThreadPoolExecutor(_CPU_BATCHES_AT_ONCE) as pool:
            results = (pool.submit(forward, batch) for batch in one_epoch())
            for result in _run_ahead(results, _STEPS_AHEAD):
                yield result.result()

    def _forward(self, batch: dict[str, Any]) -> Any:
        return tf.cast(self._model(batch["inputs"]), tf.float32), batch["kept"]

    def _step(self, batches: Iterator, shape: Shape | None) -> Any:
        strategy = self._hardware.strategy
        batch = make_static(next(batches), shape, strategy)
        outputs = strategy.run(self._forward, (batch,))
        if self._hardware.name == "multi-worker":
            # One at a time: gathered together, tensors must share a dtype.
            return tf.nest.map_structure(lambda each: strategy.gather(each, axis=0), outputs)
        replicas = strategy.experimental_local_results(outputs)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *replicas)
