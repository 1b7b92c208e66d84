"""Bucket widths from a split's length histogram."""

import numpy as np

from tfpipe.shards.manifest import Split

AUTO_BUCKETS = 8
# Matrix units work on multiples of 8, so other widths would be padded anyway.
_WIDTH_STEP = 8
# Above this, candidate widths lie a sixteenth apart, so that they stay few.
_FINE_UP_TO = 4096
# A further shape costs a compilation, so it must save this share of the token slots.
_WORTH_A_BUCKET = 0.005


def choose_widths(split: Split, count: int = AUTO_BUCKETS) -> list[int]:
    """At most `count` widths that leave the least padding."""
    lengths = np.maximum(split.lengths, 1)
    step = np.where(lengths > _FINE_UP_TO, 2 ** np.log2(lengths).astype(int) // 16, _WIDTH_STEP)
    widths, bins = np.unique(
        np.minimum(-(-lengths // step) * step, lengths[-1]), return_inverse=True
    )
    rows_up_to = np.cumsum(np.bincount(bins, split.length_counts))
    # added[i, j]: the slots of a bucket of width j whose narrower neighbour has width i.
    added = (rows_up_to[None, :] - rows_up_to[:, None]) * widths[None, :]
    added[np.tril_indices(len(widths))] = np.inf
    slots = rows_up_to * widths
    neighbours = []
    for _ in range(count - 1):
        totals = slots[:, None] + added
        if totals[:, -1].min() > slots[-1] * (1 - _WORTH_A_BUCKET):
            break
        slots = totals.min(axis=0)
        neighbours.append(totals.argmin(axis=0))
    chosen = [len(widths) - 1]
    for narrower in reversed(neighbours):
        chosen.append(narrower[chosen[-1]])
    return widths[chosen[::-1]].tolist()


def mean_width(split: Split, widths: list[int]) -> float:
    slots = np.asarray(widths)[np.searchsorted(widths, split.lengths)]
    return float(np.average(slots, weights=split.length_counts))


def padding_share(split: Split, widths: list[int]) -> float:
    mean_length = float(np.average(split.lengths, weights=split.length_counts))
    return 1 - mean_length / mean_width(split, widths)
