"""What every feature kind provides."""

import dataclasses
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self

import numpy as np
import pyarrow as pa

from tfpipe.features.cells import Column
from tfpipe.plumbing.errors import UserError

if TYPE_CHECKING:
    import tensorflow as tf


Cropping = Literal["crop", "resized_crop"] | None
"""How pictures are cut at random."""

NO_VALUE = "(none)"
"""The stratum of rows without one."""


@dataclass(frozen=True)
class Places:
    """Where encoding finds files: those that cells name, and those that `prepare` returned."""

    data: str
    assets: str


@dataclass(frozen=True)
class Encoded:
    """A feature's values for a chunk of rows. Rows that a column rejected hold anything."""

    fields: dict[str, pa.LargeListArray] = field(default_factory=dict)
    """Entries of the `tf.train.Example`: lists of integers, float32 or bytes."""
    lengths: np.ndarray | None = None
    """What rows are bucketed on."""
    choices: pa.DictionaryArray | None = None
    """Labels as text. They become class numbers once all splits have been read."""
    tallies: dict[str, np.ndarray] = field(default_factory=dict)
    """Per-row flags, which the manifest counts."""
    keys: np.ndarray | None = None
    """See `keys.py`. Only for content and numbers."""
    binned: np.ndarray | None = None
    """Numbers to stratify on, NaN where missing. Their bins are cut once all rows are read."""


@dataclass(frozen=True)
class Decoding:
    """One batch, as `decode` sees it."""

    parsed: dict[str, Any]
    is_real: "tf.Tensor"
    """False for filler rows."""
    width: "tf.Tensor"
    seeds: "tf.Tensor"
    """`[rows, 2]`, for stateless random ops."""
    cropping: Cropping = None


@dataclass(frozen=True, kw_only=True)
class Feature:
    kind: ClassVar[str]
    max_columns: ClassVar[float] = 1
    role: ClassVar[Literal["content", "numbers", "name", "class"]]
    """What it says of a row. Rows with the same content are copies of each other."""
    has_length: ClassVar[bool] = False
    """Whether rows differ in length, and so are bucketed."""
    is_column: ClassVar[bool] = False
    """Whether it is a category or some numbers, which a dense layer can read."""
    default_epochs: ClassVar[int] = 0
    """At least, for a model that reads it."""

    name: str
    columns: tuple[str, ...]
    keep: bool | None = None
    """Whether its columns, as written, are also passed through to predictions."""

    def __post_init__(self) -> None:
        if not 1 <= len(self.columns) <= self.max_columns:
            raise UserError(f"a {self.kind} feature cannot read {len(self.columns)} columns.")

    @property
    def reads_files(self) -> bool:
        return False

    @property
    def may_be_absent(self) -> bool:
        """From a split that is not trained on, since it may be a target."""
        return self.role in ("class", "numbers")

    @property
    def is_input_by_default(self) -> bool:
        """Of a model that can read any feature."""
        return self.role in ("content", "numbers")

    @property
    def stratum_names(self) -> tuple[str, ...]:
        """What its rows are sorted into for balancing. Empty if it cannot be balanced on."""
        return ()

    def prepare(self, base: str) -> tuple[Self, dict[str, bytes]]:
        """The feature with its defaults settled, and files to store beside the shards."""
        return self, {}

    def encode(self, columns: list[Column], places: Places) -> Encoded:
        raise NotImplementedError

    def outputs(self) -> list[str]:
        """The keys that `decode` returns."""
        return [self.name]

    def default_outputs(self) -> list[str]:
        """Those that `load` gives unasked. All may go to a TPU."""
        return [key for key in self.outputs() if key != f"{self.name}/score"]

    def fields(self) -> dict[str, Any]:
        """For `tf.io.parse_example`. An empty record, which is a filler row, must parse too."""
        raise NotImplementedError

    def decode(self, batch: Decoding) -> dict[str, Any]:
        return {self.name: batch.parsed[self.name]}

    def to_dict(self) -> dict[str, Any]:
        given = {key: value for key, value in dataclasses.asdict(self).items() if value is not None}
        del given["name"]
        return {"kind": self.kind, **given}
