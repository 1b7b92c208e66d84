"""Runs that are kept in memory, and rows that never touch a disk."""

import functools
import io
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf

from tfpipe import backends
from tfpipe.backends.base import Backend
from tfpipe.converter.in_memory import Records, records_of
from tfpipe.features.base import Decoding, Places
from tfpipe.features.classes import Categorical
from tfpipe.features.text import Text
from tfpipe.loader.graphs import on_the_cpu
from tfpipe.plumbing import runtime, storage
from tfpipe.plumbing.arguments import Names, Runs, RunWeights
from tfpipe.plumbing.errors import UserError
from tfpipe.prediction import ensembles
from tfpipe.prediction.given import as_frame
from tfpipe.prediction.inputs import Inputs
from tfpipe.prediction.passing import batch_limits, finished_network
from tfpipe.prediction.table import Scores, Table, score_columns
from tfpipe.prediction.viewing import Viewer, Viewing
from tfpipe.runs.run import Run
from tfpipe.tasks import predictions
from tfpipe.tokenizer.encoder import open_encoder

# A new shape costs oneDNN milliseconds, and a compiler seconds.
_WIDTH_STEP = 8


class Ensemble:
    def __init__(
        self,
        runs: Runs,
        weights: RunWeights,
        tta: Names,
        data_dir: storage.PathLike | None,
        precision: str,
    ) -> None:
        opened = ensembles.open_runs(runs)
        shares, viewing = ensembles.shares_of(weights, [0] * len(opened)), Viewing.of(opened, tta)
        backend = backends.choose("auto", "single", precision, [])
        self._members = [
            (Loaded(run, backend, viewing), share)
            for run, share in zip(opened, shares, strict=True)
            if share
        ]
        self._first, self._data_dir = self._members[0][0], data_dir and storage.absolute(data_dir)

    def predict(self, data: Any) -> pd.DataFrame:
        run = self._first.run
        if isinstance(data, Iterator):  # Each run reads it.
            data = data.read() if isinstance(data, io.IOBase) else list(data)
        frame, columns = as_frame(data, run), score_columns(run.tasks)
        scores = Scores(io.BytesIO(), len(frame), columns, is_sum=True)
        strings: dict[str, list] = {}
        for member, share in self._members:
            own = frame if member is self._first else as_frame(data, member.run)
            passed: dict[str, list] = {}
            for rows, found in member.outputs(
                Inputs(own, None, self._data_dir, []), len(own), passed
            ):
                scores.add(rows, predictions(run.tasks, found) * share)
            strings = strings or passed
        strings = {f"{name}/true" if name in columns else name: v for name, v in strings.items()}
        return Table(scores, strings, [], [*strings, *columns]).frame().set_index(frame.index)

    def embed(self, data: Any) -> np.ndarray:
        if len(self._members) > 1:
            raise UserError(ensembles.EMBEDDINGS_DIFFER)
        frame, member = as_frame(data, self._first.run), self._first
        found = np.full((len(frame), member.embedding_width), np.nan, np.float32)
        inputs = Inputs(frame, None, self._data_dir, [])
        for rows, own in member.outputs(inputs, len(frame), {}, embeds=True):
            found[rows] = own[:, member.run.width :]
        return found


class Loaded:
    def __init__(self, run: Run, backend: Backend, viewing: Viewing) -> None:
        self.run = run
        network, self._backend = finished_network(run, backend, None)
        # Without and with embeddings. Each is traced when it is first called.
        self._viewers = [Viewer(run, network, replace(viewing, embeds=e)) for e in (False, True)]
        self._functions = [self._backend.function(v, network.model.weights) for v in self._viewers]
        self._encoders = [
            open_encoder(run.path(each.stored_in))
            for each in run.inputs
            if isinstance(each, Text) and each.stored_in
        ]
        """Held, so that the run's folder is never read again."""
        limits = [getattr(each, "max_length", None) for each in run.inputs if each.has_length]
        self._widest = max((limit or np.inf for limit in limits), default=0)
        signature = [tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.int64)]
        self._decode = on_the_cpu(
            tf.function(self._decoded, autograph=False).get_concrete_function(*signature)
        )

    def outputs(
        self, data: Inputs, count: int, strings: dict[str, list], embeds: bool = False
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Batches of rows' numbers and their outputs. `strings` is given what passes through."""
        if not count:
            return
        spec, first = data.spec_for(self.run), 0
        # Whatever a caller's text looks like, it is only text.
        features: dict[str, Any] = {
            name: replace(each, from_file=bool(each.from_file)) if isinstance(each, Text) else each
            for name, each in spec.features.items()
        }
        for records in records_of(
            replace(spec, features=features), Places(data.base, self.run.folder)
        ):
            for name, cells in records.strings.items():
                strings.setdefault(features[name].shown_as or name, []).extend(cells)
            for rows, found in self._outputs(records, embeds):
                yield first + rows, found
            first += len(records.lengths)

    @functools.cached_property
    def embedding_width(self) -> int:
        return (
            self._run_batch([b""], min(_WIDTH_STEP, self._widest), embeds=True).shape[1]
            - self.run.width
        )

    def _outputs(self, records: Records, embeds: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        def run(batch: tuple[np.ndarray, int, int]) -> tuple[np.ndarray, np.ndarray]:
            rows, count, width = batch
            examples = records.examples.take(rows).to_pylist() + [b""] * (count - len(rows))
            return rows, self._run_batch(examples, width, embeds)[: len(rows)]

        batches = list(self._batches(records, *batch_limits(self._backend, self._viewers[embeds])))
        if len(batches) < 2:
            yield from map(run, batches)
            return
        with ThreadPoolExecutor(runtime.batches_at_once()) as pool:
            yield from pool.map(run, batches)

    def _run_batch(self, examples: list[bytes], width: float, embeds: bool) -> np.ndarray:
        inputs = self._decode(tf.constant(examples), tf.constant(int(width), tf.int64))
        found = self._functions[embeds](tf.nest.map_structure(np.asarray, inputs))
        return self._viewers[embeds].merge(found)

    def _batches(self, records: Records, tokens: int, rows: int) -> Iterator[tuple]:
        """Rows of like length, and the shape to pad them to."""
        order = np.argsort(-records.lengths, kind="stable")
        order, compiles = order[records.has_values[order]], self._backend.compiles
        while len(order):
            longest = max(int(records.lengths[order[0]]), 1)
            width = -(-longest // _WIDTH_STEP) * _WIDTH_STEP
            width = int(min(_power_of_two(width) if compiles else width, self._widest))
            most = max(1, tokens // width) if self._widest else rows
            own, order = order[:most], order[most:]
            yield own, min(_power_of_two(len(own)), most) if compiles else len(own), width

    def _decoded(self, examples: tf.Tensor, width: tf.Tensor) -> dict[str, Any]:
        fields = {}
        for each in self.run.inputs:
            if isinstance(each, Categorical):  # The loader would have a label from its index.
                none = len(each.names) * bool(each.missing)
                fields[each.name] = tf.io.FixedLenFeature([], tf.int64, none)
            fields |= each.fields()
        seeds = tf.zeros([tf.size(examples), 2], tf.int64)
        batch = Decoding(tf.io.parse_example(examples, fields), examples != b"", width, seeds)
        return {each.name: each.decode(batch)[each.name] for each in self.run.inputs}


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
