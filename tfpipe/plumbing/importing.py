"""The user's own code, named as `package.module:function`."""

import importlib
import os
import re
import sys
from collections.abc import Callable
from types import ModuleType

from tfpipe.plumbing.errors import UserError


def names_function(name: str) -> bool:
    return bool(re.fullmatch(r"[\w.]+:\w+", name))


def import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # As `python -m` has it, but the installed command does not.
        sys.path.append(os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise UserError(f"Cannot import {name!r}: {error}.") from None


class Functions:
    """Lets options hold names, which a run can store, where Python callers give functions."""

    def __init__(self) -> None:
        self._given: dict[str, Callable] = {}

    def name(self, function: Callable) -> str:
        inner = getattr(function, "func", function)  # Of a `functools.partial`.
        own = re.sub(r"\W", "", getattr(inner, "__name__", type(inner).__name__))
        module = re.sub(r"[^\w.]", "", str(getattr(inner, "__module__", "")))
        name = f"{module or 'python'}:{own}"
        while self._given.setdefault(name, function) is not function:
            name += "_"
        return name

    def find(self, name: str) -> Callable:
        if name in self._given:
            return self._given[name]
        if not names_function(name):
            raise UserError(f"{name!r} names no function. Write it as package.module:function.")
        module, function = name.split(":")
        if not callable(found := getattr(import_module(module), function, None)):
            raise UserError(f"The module {module!r} has no function {function!r}.")
        return found
