"""What tells one text encoder from another. The defaults are BERT's."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocabulary_size: int
    width: int
    depth: int
    heads: int
    inner_width: int
    positions: int
    """The longest input, where `position_pad_id` takes none of them."""
    token_types: int
    activation: str
    epsilon: float
    dropout: float
    attention_dropout: float
    head_dropout: float
    head_activation: str
    outputs: int = 2
    pooling: str = "first"
    scale: Sequence[float] = ()
    """With `offset`, it puts each output into its target's units."""
    offset: Sequence[float] = ()

    position_pad_id: int | None = None
    """RoBERTa numbers the tokens other than this one, starting just after it."""
    has_position_table: bool = True
    attention: str = "plain"
    """Its name in `attention.KINDS`, which say what `attention_options` they read."""
    attention_options: dict[str, Any] = field(default_factory=dict)
    embedding_width: int | None = None
    """If a dense layer widens the embeddings."""
    convolution: tuple[int, str] | None = None
    """Size and activation of one that runs beside the first block."""
    is_pre_norm: bool = False
    """Norms then come before each half of a block, after the last block, and in the head."""
    is_gated: bool = False
    unbiased: Sequence[str] = ()
    """The layers that have no bias; `norm` stands for all norms."""

    @property
    def longest_input(self) -> int:
        return self.positions - (0 if self.position_pad_id is None else self.position_pad_id + 1)
