"""What a back end supplies: devices, gradients, the all-reduce and compilation."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np

from tfpipe.backends.feed import Feed
from tfpipe.backends.kernels import Kernels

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


class PureStep(Protocol):
    """`facts` are numbers that the host sets, such as the schedule."""

    weights: dict[str, Any]
    """The Keras variables that are part of the state."""

    def first_state(self) -> dict[str, np.ndarray]:
        """The rest of the state, which all replicas share."""

    def first_sums(self) -> dict[str, np.ndarray]:
        """The part that each replica has for itself. It is zero between updates."""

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
        """Over all replicas since the last call, and the seconds spent waiting for input."""

    @abstractmethod
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the tensors that a checkpoint needs."""

    @abstractmethod
    def read(self, name: str) -> np.ndarray:
        """This worker's copy, so that the chief can save without the others."""

    @abstractmethod
    def write(self, name: str, values: np.ndarray) -> None: ...


class Logs(ABC):
    """For TensorBoard."""

    @abstractmethod
    def write(self, update: int, values: dict[str, float]) -> None: ...

    @abstractmethod
    def profile(self, is_on: bool) -> None: ...

    @abstractmethod
    def close(self) -> None: ...


class Backend(ABC):
    name: str
    """Of the strategy."""
    precision: str
    is_chief: bool

    @property
    @abstractmethod
    def replicas(self) -> int: ...

    @property
    @abstractmethod
    def device(self) -> str:
        """CPU, GPU or TPU."""

    @property
    @abstractmethod
    def has_other_workers(self) -> bool: ...

    @property
    @abstractmethod
    def compiles(self) -> bool:
        """Whether each shape is compiled, and so must be static."""

    @property
    @abstractmethod
    def kernels(self) -> Kernels: ...

    def __str__(self) -> str:
        plural = "s" * (self.replicas > 1)
        return (
            f"{self.name} strategy, {self.replicas} {self.device} replica{plural}, {self.precision}"
        )

    @abstractmethod
    def scope(self) -> AbstractContextManager:
        """In which a model's weights are made."""

    @abstractmethod
    def total(self, value: float) -> float:
        """The sum of each worker's `value`. All workers must ask at the same point."""

    @abstractmethod
    def stepper(self, step: PureStep, facts: dict[str, np.ndarray], feed: Feed) -> Stepper: ...

    @abstractmethod
    def forward(self, function: Callable, feed: Feed) -> Callable[[], Iterator]:
        """Each call of the result gives `function` of an epoch's batches, in NumPy."""

    @abstractmethod
    def logs(self, folder: str) -> Logs: ...

    # These are called within a step.

    @abstractmethod
    def gradients(self, function: Callable, weights: Sequence) -> tuple[list, Any]:
        """`function(weights)` gives a loss and something else, which is returned too."""

    @abstractmethod
    def sum_over_replicas(self, tensors: list) -> list: ...

    @abstractmethod
    def replica_number(self) -> Any: ...
