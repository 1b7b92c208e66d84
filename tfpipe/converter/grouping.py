"""Which rows must stay on one side of a holdout or fold: a `group_by` value's, and copies."""

from dataclasses import dataclass

import numpy as np

from tfpipe.features import keys as row_keys
from tfpipe.plumbing import hashing
from tfpipe.plumbing.errors import UserError

# Links may chain groups up to this share of the rows, or to twice the largest unchained one.
_HARMLESS_SHARE = 0.02


@dataclass(frozen=True)
class Groups:
    of_row: np.ndarray
    """Numbered from 0."""
    keys: np.ndarray
    """One for each group. They follow from its content, never from its place in the source."""


def find_groups(
    named: np.ndarray | None,
    contents: list[np.ndarray],
    numbers: list[np.ndarray],
    others: list[np.ndarray],
    split_copies: bool,
) -> Groups:
    """All arguments are row keys: of `group_by`, of texts and pictures, of numbers, of the rest."""
    links = [] if named is None else [named]
    if not split_copies:
        links += _copies(contents, numbers)
    keys = next(iter(links), None)
    if keys is None or not keys.all():
        loners = _told_apart(row_keys.joint([*contents, *numbers, *others]))
        keys = loners if keys is None else np.where(keys == row_keys.EMPTY, loners, keys)
    roots = _connect_within_reason(links, len(keys))
    is_root = roots == np.arange(len(roots))
    of_row, least = (np.cumsum(is_root) - 1)[roots], keys[is_root]
    np.minimum.at(least, of_row, keys)
    return Groups(of_row, least)


def _copies(contents: list[np.ndarray], numbers: list[np.ndarray]) -> list[np.ndarray]:
    """The keys whose equality makes two rows copies."""
    if chosen := row_keys.telling(contents, numbers):
        return [contents[number] for number in chosen]
    # Equal numbers are copies only where most rows differ; elsewhere they meet by chance.
    wholes = [row_keys.joint([*contents, *numbers])] if contents or numbers else []
    return [keys for keys in wholes if 2 * row_keys.count_distinct(keys) > len(keys)]


def _connect_within_reason(links: list[np.ndarray], rows: int) -> np.ndarray:
    """A "[deleted]" under every author would chain all rows. Then only rare values link groups."""
    roots = _connect(links, rows)
    if len(links) < 2 or (largest := np.bincount(roots).max()) <= _HARMLESS_SHARE * rows:
        return roots
    unchained = int(np.bincount(_connect(links[:1], rows)).max())
    if largest <= 2 * unchained:
        return roots
    roots = _connect([links[0], *map(_only_rare, links[1:])], rows)
    if (largest := np.bincount(roots).max()) > max(2 * unchained, rows / 2):
        raise UserError(
            f"Copies of texts or pictures chain {largest:,} of the {rows:,} rows into one group, "
            "so no fair part can be held out. Remove the copies, or set `split_copies: true`."
        )
    return roots


def _only_rare(keys: np.ndarray) -> np.ndarray:
    distinct, of_row, counts = np.unique(keys, return_inverse=True, return_counts=True)
    is_kept = row_keys.is_rare(distinct, counts, len(keys))[of_row]
    return np.where(is_kept, keys, np.uint64(row_keys.EMPTY))


def _first_places(ordered: np.ndarray) -> np.ndarray:
    """Where each value first stands: [5, 5, 8, 9, 9] gives [0, 0, 2, 3, 3]."""
    is_new = np.append(True, ordered[1:] != ordered[:-1])
    return np.maximum.accumulate(np.where(is_new, np.arange(len(ordered)), 0))


def _told_apart(keys: np.ndarray) -> np.ndarray:
    """Rows that are alike in everything differ by how many of their like come before them."""
    order = np.argsort(keys, kind="stable")
    earlier = np.empty(len(keys), np.uint64)
    earlier[order] = np.arange(len(keys)) - _first_places(keys[order])
    return keys + hashing.scramble(earlier, 0)


def _connect(links: list[np.ndarray], rows: int) -> np.ndarray:
    """For each row, the first row that it is joined to by any chain of equal keys."""
    pairs = [np.zeros((2, 0), np.int64)]
    for keys in links:
        order = np.argsort(keys)
        peers = np.stack([order, order[_first_places(keys[order])]])
        pairs.append(peers[:, (peers[0] != peers[1]) & (keys[order] != row_keys.EMPTY)])
    roots, joined = np.arange(rows), np.concatenate(pairs, axis=1)
    while (joined := joined[:, joined[0] != joined[1]]).size:
        np.minimum.at(roots, joined.max(axis=0), joined.min(axis=0))
        while not np.array_equal(above := roots[roots], roots):
            roots = above
        joined = roots[joined]
    return roots
