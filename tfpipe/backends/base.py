"""What a back end supplies: devices, gradients, the all-reduce and compilation."""

import itertools
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from tfpipe.backends.kernels import Kernels
from tfpipe.plumbing.accelerators import Accelerator

if TYPE_CHECKING:  # The step needs no TensorFlow, but the loader does.
    from tfpipe.backends.feed import Feed


TRACING = threading.RLock()
"""A model is traced by one thread at a time, since tracing changes its layers."""

State = dict[str, Any]
"""Tensors by name."""


class Totals(NamedTuple):
    """Of one step on one replica or, added up, of many."""

    loss: Any = 0.0
    weight: Any = 0.0
    rows: Any = 0.0
    tokens: Any = 0.0
    slots: Any = 0.0
    bad_updates: Any = 0.0


class Whole(NamedTuple):
    """A trained weight as the model reads it. In the state, a replica may have only a part."""

    shape: tuple[int, ...]
    dtype: str
    """The model reads no more of its bits than these."""


class PureStep(Protocol):
    """`facts` are numbers that the host sets, such as the schedule."""

    weights: dict[str, Any]
    """The Keras variables that are part of the state."""
    divisible: set[str]
    """The tensors of the state that are updated value by value, so a replica needs only a part."""

    def first_state(self) -> dict[str, np.ndarray]:
        """The rest of the state, which all replicas share."""

    def first_sums(self) -> dict[str, np.ndarray]:
        """The part that is zero between updates, and may differ between replicas."""

    def learn(self, state: State, facts: State, batch: Any) -> tuple[State, Totals]: ...

    def flush(self, state: State, facts: State) -> tuple[State, Totals]: ...


class Stepper(ABC):
    """Holds a step's state on the devices, and runs the step without waiting for them."""

    @abstractmethod
    def start(self, batch: int) -> None:
        """Opens the feed there."""

    @abstractmethod
    def set_facts(self, facts: dict[str, np.ndarray]) -> None: ...

    @abstractmethod
    def learn(self) -> None: ...

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def take_totals(self) -> tuple[Totals, float]:
        """Over all replicas since the last call, and the seconds spent waiting for input.

        It waits for the steps so far, so it comes before any reading of the state.
        """

    @abstractmethod
    def update_model(self) -> None:
        """Gives the Keras variables the state's weights."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that a checkpoint needs."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """This worker's copy, so that the chief can save without the others."""

    @abstractmethod
    def write(self, name: str, values: np.ndarray) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Backend(ABC):
    title: ClassVar[str]

    name: str
    """Of the strategy."""
    precision: str
    accelerator: Accelerator
    kernels: Kernels
    compiles: bool
    """Whether each shape is compiled, and so must be static."""
    is_chief: bool = True

    @property
    @abstractmethod
    def replicas(self) -> int: ...

    @property
    @abstractmethod
    def has_other_workers(self) -> bool: ...

    @property
    def parts(self) -> int:
        """Into which the optimizer's state is divided."""
        return 1

    @property
    def device(self) -> str:
        return self.accelerator.kind

    def __str__(self) -> str:
        replicas = f"{self.replicas} {self.device} replica{'s' * (self.replicas > 1)}"
        return f"{self.name} strategy on {self.title}, {replicas}, {self.precision}"

    @abstractmethod
    def scope(self) -> AbstractContextManager:
        """In which a model's weights are made."""

    @abstractmethod
    def for_layers(self, layers: list) -> Self:
        """The back end that runs a model of these, once they are tuned."""

    @abstractmethod
    def total(self, value: float) -> float:
        """The sum of each worker's `value`. All workers must ask at the same point."""

    @abstractmethod
    def stepper(self, step: PureStep, facts: dict[str, np.ndarray], feed: "Feed") -> Stepper: ...

    @abstractmethod
    def forward(self, model: Callable, weights: list, feed: "Feed") -> Callable[[], Iterator]:
        """Each call of the result gives an epoch's `outputs_and_rows`, in NumPy blocks."""

    @abstractmethod
    def function(self, model: Callable, weights: list) -> Callable[[Any], np.ndarray]:
        """For single batches of arrays, on the first device."""

    @abstractmethod
    def profiling(self, folder: str) -> AbstractContextManager:
        """Records for TensorBoard."""

    def as_piece[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Of a step, with no exchange in it. Where a whole step cannot be compiled, these are."""
        return function

    # These are called within a step.

    @abstractmethod
    def gradients(
        self, function: Callable, weights: Sequence, wholes: Sequence[Whole]
    ) -> tuple[list, Any]:
        """`function(whole weights)` gives a loss and something else, which is returned too."""

    @abstractmethod
    def sum_over_replicas(self, gradients: list) -> list:
        """Unless `gradients` has already summed them."""

    @abstractmethod
    def squared_norm(self, gradients: list, whole_shapes: Sequence[tuple]) -> Any:
        """Of all the summed gradients."""

    @abstractmethod
    def replica_number(self) -> Any: ...


class KeptStream:
    """An endless stream, kept while it stands at the start of a pass. Opening one is slow."""

    def __init__(self, open_stream: Callable[[], Any]) -> None:
        self._open, self._rested = open_stream, None

    @contextmanager
    def one_pass(self) -> Iterator[Any]:
        batches, self._rested = self._rested or self._open(), None
        yield batches
        self._rested = batches


def outputs_and_rows(model: Callable, batch: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    return model(batch["inputs"]), batch["labels"] | {"row_id": batch["row_id"]}


def run_ahead[T](items: Iterator[T], count: int) -> Iterator[T]:
    """Each item only when `count` more have been started, so that the devices never wait."""
    pending = deque(itertools.islice(items, count))
    while pending:
        pending.extend(itertools.islice(items, 1))
        yield pending.popleft()
