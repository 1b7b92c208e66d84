"""`multilabel`: any number of classes a row, from a column for each or from one list."""

import ast
import json
import math
import re
import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tfpipe.features.base import NO_VALUE, Decoding, Encoded, Places
from tfpipe.features.cells import Column
from tfpipe.features.classes import Categorical, as_number
from tfpipe.features.label import reaches
from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError, brief

_JOINT = "\x1f"
_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
# A list as Python, NumPy, JSON, R or PostgreSQL prints it.
_PRINTED = re.compile(
    r"""\[([^][]*|\s*['"n].*)\]|\{(.*)\}|c?\((\s*(?:['"\d].*)?)\)|set\(()\)""", re.DOTALL
)
_NUMPY_SCALAR = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")


def items_in(cell: str, separator: str) -> list[str]:
    """Of a cell of text. An item in quotes is whole, whatever it holds."""
    if not (printed := _PRINTED.fullmatch(cell)):
        return [item for part in cell.split(separator) if (item := part.strip())]
    inside = _NUMPY_SCALAR.sub(r"\1", printed[printed.lastindex or 0])
    if re.fullmatch(r"[\d\s.,+-]*", inside):
        return inside.replace(",", " ").split()
    marks = re.escape(separator + ",")
    items = re.findall(rf"\s*(?:({_QUOTED})|([^{marks}]+))", inside)
    return [
        item for quoted, bare in items if (item := (_unquote(quoted) if quoted else bare).strip())
    ]


def _unquote(item: str) -> str:
    for read in (json.loads, ast.literal_eval):
        try:
            with warnings.catch_warnings(action="ignore"):
                return read(item).encode(errors="replace").decode()
        except (ValueError, SyntaxError):
            continue
    return item[1:-1]


def _as_flags(choice: str) -> list[bool] | None:
    items = list(map(as_number, choice.split(_JOINT)))
    return [item == "1" for item in items] if len(items) > 1 and {*items} <= {"0", "1"} else None


@dataclass(frozen=True, kw_only=True)
class Multilabel(Categorical):
    kind: ClassVar[str] = "multilabel"
    max_columns: ClassVar[float] = math.inf

    separator: str | None = None
    """Between the classes in a cell of text; by default a comma. If given, within items too."""
    flags: bool | None = None
    """Whether a list holds a 0 or 1 for each class. By default the training data decides."""
    has_scores: bool | None = None
    """Set at conversion. Shards of format 1 hold none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.columns) > 1 and len(self.names) not in (0, len(self.columns)):
            raise UserError("`classes` must name one class for each of `columns`.")
        if len(self.columns) == 1 and (self.threshold is not None or self.missing):
            raise UserError("`threshold` and `missing` need `columns`, with one for each class.")

    @property
    def stratum_names(self) -> tuple[str, ...]:
        return (*self.names, NO_VALUE)

    @property
    def _lacking(self) -> str:
        return f"{self.name}/missing"

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        if len(self.columns) == 1:
            return self, {}
        has_scores = self.threshold is not None or None
        return replace(
            self, classes=self.classes or self.columns, flags=False, has_scores=has_scores
        ), {}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        if len(columns) > 1:
            by_column = zip(*map(self._marks, columns), strict=True)
            marked, scores, lacks = (np.stack(each, axis=1) for each in by_column)
            fields = {}
            if self.has_scores:
                fields[self.score] = ragged.lists(
                    scores.ravel(), np.full(len(scores), len(columns))
                )
            if self.missing:
                fields[self._lacking] = ragged.lists(np.nonzero(lacks)[1], lacks.sum(axis=1))
            names = pa.array(self.names).take(np.nonzero(marked)[1])
            return Encoded(fields, choices=_joined(names, marked.sum(axis=1)).dictionary_encode())
        column = columns[0]
        if column.holds_lists:
            items, counts = column.list_items()
            coded = _joined(self.words(items), counts).dictionary_encode()
            lists: list[list[str]] = [
                cell.split(_JOINT) if cell else [] for cell in coded.dictionary.to_pylist()
            ]
            if self.separator:
                lists = [
                    [n for item in each for n in items_in(item, self.separator)] for each in lists
                ]
        else:
            coded = column.list_text().dictionary_encode()
            lists = [items_in(cell, self.separator or ",") for cell in coded.dictionary.to_pylist()]
        choices, codes = list(map(_JOINT.join, lists)), coded.indices.to_numpy()
        self._check_lists(column, choices, codes)
        return Encoded(choices=pa.array(choices, pa.large_string()).take(codes).dictionary_encode())

    def _check_lists(self, column: Column, choices: list[str], codes: np.ndarray) -> None:
        count = len(self.names)
        are_flags = [
            len(flags := _as_flags(each) or []) > 0 and count in (0, len(flags)) for each in choices
        ]
        if self.flags:
            wrong = [bool(each) and not fits for each, fits in zip(choices, are_flags, strict=True)]
            column.reject(
                np.array(wrong)[codes], f"not a 0 or 1 for each of {count or 'the'} classes."
            )
            return
        # What may be flags waits for the whole column to decide.
        lists = [
            [] if fits and self.flags is None else self.members(each)
            for each, fits in zip(choices, are_flags, strict=True)
        ]
        values = [item for each in lists for item in each]
        sizes = np.array(list(map(len, lists)), np.int64)
        numbers = ragged.ranges(ragged.offsets_of(sizes)[codes], sizes[codes])
        rows = np.repeat(np.arange(len(codes)), sizes[codes])
        cells = pa.array(values, pa.large_string()).take(numbers)
        self.check(Column(column.name, cells, column.problems, rows), values, numbers)

    def _marks(self, column: Column) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        cut = 1 if self.threshold is None else self.threshold
        marks, scores, lacks = reaches(column, cut, self.missing)
        if self.threshold is None:
            column.reject(~marks & (scores != 0) | (scores > 1), "not 0 or 1. Set `threshold`.")
        return marks, scores, lacks

    def members(self, choice: str) -> list[str]:
        if self.flags and len(flags := _as_flags(choice) or []) == len(self.names):
            return [name for name, is_set in zip(self.names, flags, strict=True) if is_set]
        if self.flags and choice:
            return [f"[{choice}]"]  # Which is no class.
        return choice.split(_JOINT) if choice else []

    def with_classes(self, choices: list[str]) -> Self:
        if self.flags is False:
            return super().with_classes(choices)
        lists = {choice: _as_flags(choice) for choice in choices if choice}
        # A list of classes names none twice, and is not the same two in every row.
        sure = [each for each in lists.values() if each and (len(each) > 2 or each[0] == each[1])]
        if not (self.flags or (lists and all(lists.values()))):
            if len(sure) * 2 > len(lists):
                odd = next(choice for choice, flags in lists.items() if not flags)
                raise UserError(
                    f"Feature {self.name!r} holds lists of 0 and 1, but also "
                    f"{brief(odd.split(_JOINT))}. Fix that row, or set `flags` to true or false."
                )
            return replace(self, flags=False).with_classes(choices)
        lengths = [len(each) for each in lists.values() if each]
        count = max(set(lengths), key=lengths.count, default=0)
        return replace(self, flags=True, classes=self.classes or tuple(map(str, range(count))))

    def strata(self, members: list[list[int]], class_counts: np.ndarray) -> list[int]:
        """The rarest label. Rows without one form a stratum of their own, after the classes."""
        rank = np.argsort(np.argsort(class_counts, kind="stable")).tolist()
        return [min(numbers, key=rank.__getitem__, default=len(rank)) for numbers in members]

    def outputs(self) -> list[str]:
        optional = {self.score: self.has_scores, f"{self.name}/present": self.missing}
        return [self.name, *(key for key, is_there in optional.items() if is_there)]

    def fields(self) -> dict[str, Any]:
        import tensorflow as tf

        lists = [self.name, self._lacking] if self.missing else [self.name]
        fields = {key: tf.io.RaggedFeature(tf.int64, row_splits_dtype=tf.int64) for key in lists}
        if self.has_scores:
            zeros = [0.0] * len(self.names)
            fields[self.score] = tf.io.FixedLenFeature([len(zeros)], tf.float32, zeros)
        return fields

    def decode(self, batch: Decoding) -> dict[str, Any]:
        import tensorflow as tf

        def marks(rows: Any) -> Any:
            places = tf.stack([rows.value_rowids(), rows.values], axis=1)
            shape = tf.stack([rows.nrows(), len(self.names)])
            flags = tf.scatter_nd(places, tf.ones_like(rows.values, tf.float32), shape)
            return tf.ensure_shape(flags, [None, len(self.names)])

        found = {self.name: marks(batch.parsed[self.name])}
        if self.has_scores:
            found[self.score] = batch.parsed[self.score]
        if self.missing:
            found[f"{self.name}/present"] = marks(batch.parsed[self._lacking]) == 0
        return found


def _joined(names: pa.Array, counts: np.ndarray) -> pa.Array:
    joint = pa.scalar(_JOINT, pa.large_string())
    return pc.binary_join(ragged.lists(names.cast(joint.type), counts), joint)
