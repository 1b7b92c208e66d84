"""How several texts share one row: the tokens between them, and how much of each is kept."""

from typing import Any

import numpy as np


def template_for(facts: dict[str, Any], texts: int) -> dict[str, list]:
    """Texts after the second are joined on as the second is, and have its token type."""
    if texts == 1:
        return facts["single"]
    before, between, after = facts["pair"]["specials"]
    *opening, second, closing = facts["pair"]["types"]
    more = texts - 2
    return {
        "specials": [before, *[between] * (more + 1), after],
        "types": [*opening, second, *[[second] * len(between), second] * more, closing],
    }


def head_length(kept: Any, keep: str) -> Any:
    """How many of the `kept` tokens come from the start of the text; the rest are its end."""
    return kept * {"head": 2, "head_tail": 1, "tail": 0}[keep] // 2


def kept_lengths(lengths: list, room: int, arrays: Any = np) -> list:
    """For a pair, transformers' `longest_first`: the longer text gives way, and gets an odd token.

    `arrays` is NumPy or TensorFlow.
    """
    if len(lengths) == 1:
        return [arrays.minimum(lengths[0], room)]
    if len(lengths) > 2:
        return _fair_lengths(lengths, room, arrays)
    first, second = lengths
    shorter = arrays.minimum(arrays.minimum(first, second), room // 2)
    longer = arrays.minimum(arrays.maximum(first, second), room - shorter)
    swapped = first > second
    return [arrays.where(swapped, longer, shorter), arrays.where(swapped, shorter, longer)]


def _fair_lengths(lengths: list, room: int, arrays: Any) -> list:
    """Long texts are cut to one length. With room for 11, [2, 9, 9] keep [2, 5, 4]."""
    zero = lengths[0] * 0
    most = zero
    for _ in lengths:  # Each round shares out what the texts that fit have left.
        spare = room - sum(arrays.minimum(each, most) for each in lengths)
        longer = sum(arrays.where(each > most, zero + 1, zero) for each in lengths)
        most = most + spare // arrays.maximum(longer, 1)
    spare, kept = room - sum(arrays.minimum(each, most) for each in lengths), []
    for each in lengths:
        kept.append(arrays.minimum(each, most + arrays.minimum(spare, 1)))
        spare = spare - (kept[-1] - arrays.minimum(each, most))
    return kept
