"""TFRecords of `Example` or `SequenceExample`, plain or compressed. All columns hold lists."""

from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa

from tfpipe.converter.readers.block import Block
from tfpipe.plumbing import ragged
from tfpipe.plumbing.errors import UserError
from tfpipe.shards import index, records
from tfpipe.shards.parsing import Examples
from tfpipe.spec.schema import Source


def read(path: str, source: Source, wanted: Collection[str] | None) -> Iterator[Block]:
    """`wanted=None` reads every feature."""
    is_plain = not records.is_compressed(path)
    available: dict[str, None] = {}
    count = offset = 0
    try:
        for group in records.read_groups(path):
            examples = Examples(group)
            names, columns = examples.columns(wanted)
            available.update(dict.fromkeys(names))
            numbers, kept = count + 1 + np.arange(len(group)), ~examples.is_bad
            absent = ragged.lists(pa.nulls(0), np.zeros(kept.sum(), int))
            sizes = np.array(list(map(len, group))) + records.FRAME_BYTES
            starts = offset + ragged.offsets_of(sizes)[:-1]
            extents = np.stack([starts, sizes, index.checks_of(group)], axis=1)
            yield Block(
                {n: columns.get(n, absent) for n in available if wanted is None or n in wanted},
                list(available),
                numbers[kept],
                "record",
                dict.fromkeys(numbers[~kept].tolist(), "it is not a tf.train.Example."),
                extents[kept] if is_plain and not examples.has_lists else None,
            )
            count, offset = count + len(group), offset + int(sizes.sum())
    except records.Damaged as error:
        raise UserError(f"the file {error}.") from None
