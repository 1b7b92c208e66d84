"""The default batch: on an accelerator, as many tokens as its memory and the data allow."""

import math
from dataclasses import replace

import numpy as np

from tfpipe.backends.base import Backend
from tfpipe.loader.selection import Selection
from tfpipe.models.network import Network
from tfpipe.recipe import Recipe
from tfpipe.shards import lengths

_ROWS_PER_REPLICA = 16
# What the networks' own learning rates are meant for.
_BASE_ROWS = 32
# The `batches` suite tries the first. The others are caution: no such batch has been trained with.
_FEWEST_UPDATES = 500
_MOST_TOKENS = 16_384
_MOST_RATE_FACTOR = 4
# A guess at how many updates run in the time that a shape takes to compile.
_UPDATES_A_SHAPE, _FEWEST_SHAPES = 500, 3
# JAX takes three quarters of a GPU's memory.
_USABLE_MEMORY = 0.7
# For each weight: itself and its two moments, and a copy and a gradient during the step.
_KEPT_BYTES, _PASSING_BYTES = 12, 8


def usual_rows(replicas: int) -> int:
    return max(replicas * _ROWS_PER_REPLICA, _fewest_rows(replicas))


def _fewest_rows(replicas: int) -> int:
    return replicas * -(-_BASE_ROWS // replicas)


def with_batches(
    recipe: Recipe, network: Network, selection: Selection, backend: Backend
) -> Recipe:
    """Settles `batch_size` or `batch_tokens`, `buckets` and `learning_rate`."""
    rate, is_open = network.default_learning_rate, not (recipe.batch_size or recipe.batch_tokens)
    token_bytes = network.bytes_per_token(selection.split.lengths[-1])
    if is_open and token_bytes and backend.accelerator.memory:
        fitting = _free_bytes(recipe, network, backend) // token_bytes
        recipe, rows = _filling(recipe, selection, backend.replicas, fitting)
        rate = float(f"{rate * min(math.sqrt(rows / _BASE_ROWS), _MOST_RATE_FACTOR):.2g}")
    elif is_open:
        recipe = replace(recipe, batch_size=usual_rows(backend.replicas))
    buckets = recipe.buckets or lengths.AUTO_BUCKETS
    return replace(recipe, buckets=buckets, learning_rate=recipe.learning_rate or rate)


def _free_bytes(recipe: Recipe, network: Network, backend: Backend) -> int:
    kept = (_KEPT_BYTES + 4 * (recipe.accumulate > 1)) / backend.parts
    weights = sum(math.prod(weight.shape) for weight in network.model.weights)
    return int(_USABLE_MEMORY * backend.accelerator.memory - weights * (kept + _PASSING_BYTES))


def _filling(
    recipe: Recipe, selection: Selection, replicas: int, fitting: int
) -> tuple[Recipe, float]:
    """The recipe, and the mean rows of its batches. `fitting` is the most tokens for a core."""
    split, folds = selection.split, selection.manifest.spec.folds
    # The same for every fold, so that all share their compiled shapes.
    rows = split.rows * (1 - 1 / folds.count if folds and recipe.fold is not None else 1)
    rows *= (recipe.epochs or 1) / recipe.accumulate
    longest = max(split.lengths[-1], 1)
    most = min(_MOST_TOKENS, max(fitting, longest))

    def mean_width(buckets: int) -> float:
        return lengths.mean_width(split, lengths.choose_widths(split, buckets))

    updates = rows * mean_width(lengths.AUTO_BUCKETS) / replicas / most
    shapes = int(np.clip(updates // _UPDATES_A_SHAPE, _FEWEST_SHAPES, lengths.AUTO_BUCKETS))
    recipe = replace(recipe, buckets=recipe.buckets or shapes)
    width = mean_width(recipe.buckets or shapes)
    tokens = max(1, min(most, rows * width / replicas / _FEWEST_UPDATES))
    tokens = replicas * max(longest, 2 ** int(math.log2(tokens)))
    fewest = _fewest_rows(replicas)
    if tokens / width <= fewest and fewest * longest <= replicas * fitting:
        return replace(recipe, batch_size=fewest), fewest
    return replace(recipe, batch_tokens=tokens), tokens / width
