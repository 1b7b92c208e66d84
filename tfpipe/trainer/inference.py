"""Run a model over every row of a selection, exactly once, on all replicas."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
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

# For each replica. A CPU is fastest when a batch's activations stay in its cache.
_CPU_TOKENS, _CPU_ROWS = 2048, 16
_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS = 16_384, 64
_UNCOMPILED_BUCKETS = 32
_STEPS_AHEAD = 8


class Predictor:
    def __init__(
        self,
        network: Network,
        hardware: Hardware,
        selection: Selection,
        inputs: Sequence[str],
        labels: Sequence[str] = (),
    ) -> None:
        """`labels` are further features to return beside the logits."""
        features = selection.manifest.spec.features
        has_tokens = any(isinstance(features[name], TokenSequence) for name in inputs)
        tokens, rows = (_CPU_TOKENS, _CPU_ROWS)
        if hardware.device != "CPU":
            tokens, rows = (_ACCELERATOR_TOKENS, _ACCELERATOR_ROWS)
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
        self._model, self._hardware, self._rows = network.model, hardware, selection.rows

    def __iter__(self) -> Iterator[tuple[np.ndarray, dict[str, np.ndarray]]]:
        """Logits, and `row_id` with the labels, a batch at a time and without filler."""
        batches, seen = self.feed.iterator(0), 0
        steps = (self.step(batches, shape) for shape in self._shapes())
        # Results are fetched some steps late, so that the devices never wait for the host.
        pending = deque(itertools.islice(steps, _STEPS_AHEAD * (self._hardware.device != "CPU")))
        hidden = None if self._hardware.is_chief else True
        with tqdm(
            desc="predicting", total=self._rows, unit=" rows", disable=hidden, leave=False
        ) as bar:
            while seen < self._rows:
                pending.extend(itertools.islice(steps, 1))
                logits, kept = tf.nest.map_structure(np.asarray, pending.popleft())
                is_real = kept["row_id"] >= 0
                seen += int(is_real.sum())
                bar.update(int(is_real.sum()))
                yield logits[is_real], {name: values[is_real] for name, values in kept.items()}

    def _shapes(self) -> Iterator[Shape | None]:
        """Endless where nothing runs ahead, since counting the steps costs a pass of planning."""
        shapes = self.feed.shapes(0)
        if self._hardware.device == "CPU":
            return shapes
        return itertools.islice(shapes, self.feed.steps_in(0))

    def _step(self, batches: Iterator, shape: Shape | None) -> Any:
        strategy = self._hardware.strategy
        batch = make_static(next(batches), shape, strategy)
        outputs = strategy.run(
            lambda batch: (tf.cast(self._model(batch["inputs"]), tf.float32), batch["kept"]),
            (batch,),
        )
        if self._hardware.name == "multi-worker":
            # One at a time: gathered together, tensors must share a dtype.
            return tf.nest.map_structure(lambda each: strategy.gather(each, axis=0), outputs)
        replicas = strategy.experimental_local_results(outputs)
        return tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), *replicas)
