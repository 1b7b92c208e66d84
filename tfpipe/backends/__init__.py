"""What runs a step on devices. A back end is one folder, with a subclass of `Backend`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tfpipe.backends.base import Backend


def choose(strategy: str, precision: str, paths: list[str]) -> "Backend":
    """`paths` are those that every host must reach."""
    from tfpipe.backends.tensorflow import hardware

    return hardware.choose(strategy, precision, paths)
