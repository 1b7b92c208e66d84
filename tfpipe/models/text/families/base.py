"""What every family provides: how to read its config, and its names for the weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tfpipe.models.text.architecture import Architecture
from tfpipe.plumbing.errors import UserError

Config = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Family:
    title: str
    """What transformers' classes start with."""
    root: str
    """The classifier's name for its encoder."""
    architecture: Callable[[Config], Architecture]
    modules: dict[str, str]
    """For `part/layer`, the checkpoint's modules that are stacked to make it.

    A leading dot stands for the `root`, and `{}` for a block's number.
    """
    pooling_config: Callable[[str], Config] = lambda pooling: {"tfpipe_pooling": pooling}

    def modules_of(self, part: str, layer: str) -> list[str]:
        part, _, number = part.partition("_")
        names = self.modules[f"{part}/{layer}"].format(*[number] * 3).split()
        return [self.root * name.startswith(".") + name for name in names]


def require(config: Config, **values: Any) -> None:
    """Each is also what a config without the key means."""
    for key, value in values.items():
        if config.get(key, value) != value:
            raise UserError(
                f"The model's config has {key} = {config[key]!r}. Only {value!r} is supported."
            )
