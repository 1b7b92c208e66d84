"""A DataFrame -> the records that shards would hold of it, without writing any."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from tfpipe.converter.chunk_encoding import Features, rows_without_values
from tfpipe.converter.sources import Chunk, chunks_of
from tfpipe.features import notation
from tfpipe.features.base import Places
from tfpipe.features.classes import Categorical
from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError
from tfpipe.shards import example
from tfpipe.spec.schema import Spec


class Records(NamedTuple):
    """Of some rows that follow each other."""

    examples: pa.Array
    lengths: np.ndarray
    has_values: np.ndarray
    """False for a row that is empty where a feature needs a value."""
    strings: dict[str, list]


def records_of(spec: Spec, places: Places) -> Iterator[Records]:
    """For a spec whose features are prepared, and list their classes."""
    for chunk in chunks_of(spec, places.data, storage.Catalog()):
        features, rows = Features.of(chunk, places), len(chunk.block.numbers)
        _raise_problems(chunk, features)
        fields, lengths, strings = features.fields, np.zeros(rows, np.int64), {}
        for name, encoded in features.encoded.items():
            if isinstance(feature := spec.features[name], Categorical) and encoded.choices:
                choices = encoded.choices.dictionary.to_pylist()
                numbers = [feature.number_of(feature.members(choice)) for choice in choices]
                fields[name] = pa.array(numbers, pa.large_list(pa.int64())).take(
                    encoded.choices.indices
                )
            if encoded.lengths is not None:
                lengths = np.maximum(lengths, encoded.lengths)
            if feature.role == "name":
                cells = fields.pop(name).flatten().cast(pa.large_binary()).to_pylist()
                strings[name] = [cell.decode(errors="backslashreplace") for cell in cells]
        examples = example.examples(*(example.entry(name, each) for name, each in fields.items()))
        has_values = ~np.isin(np.arange(rows), list(features.problems))
        yield Records(examples, lengths, has_values, strings)


def _raise_problems(chunk: Chunk, features: Features) -> None:
    numbers, empty = chunk.block.numbers, rows_without_values(chunk, list(features.problems))
    found = [(row, why) for row, why in features.problems.items() if numbers[row] not in empty]
    for name, column in features.columns.items():
        if doubt := notation.disagreement(column.styles, leans_to_comma=False):
            found.append((doubt[0], f"column {name!r} {doubt[1]}"))
    if found:
        row, why = min(found)
        raise UserError(f"Row {numbers[row]}: {why}")
