"""Checks a public function's arguments against its annotations, to name the one that is wrong."""

import collections.abc
import functools
import inspect
import numbers
import os
import types
import typing
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tfpipe.plumbing.errors import UserError, brief, suggest


@typing.runtime_checkable
class DataFrame(typing.Protocol):
    """pandas's, without the wait for its import."""

    iloc: Any
    columns: Any


type Data = str | os.PathLike[str] | DataFrame
type Runs = str | os.PathLike[str] | collections.abc.Sequence[str | os.PathLike[str]]
type RunWeights = str | collections.abc.Sequence[float] | None
type Names = str | collections.abc.Sequence[str] | None

_KINDS: dict[Any, tuple[Any, str]] = {
    bool: (bool | np.bool_ | numbers.Integral, "True or False"),
    int: (numbers.Integral, "a whole number"),
    float: (numbers.Real, "a number"),
    str: (str, "a string"),
    os.PathLike: (os.PathLike, "a path"),
    type(None): (type(None), "None"),
    collections.abc.Callable: (collections.abc.Callable, "a function"),
}
_LISTS = (collections.abc.Sequence, collections.abc.Iterable, tuple)


def checked[F: Callable](function: F) -> F:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        signature = inspect.signature(function)
        try:
            given = signature.bind(*arguments, **keywords).arguments
        except TypeError as error:
            unknown = [name for name in keywords if name not in signature.parameters]
            advice = f" {suggest(unknown[0], signature.parameters)}" if unknown else ""
            raise UserError(f"{function.__name__.lstrip('_')}(): {error}.{advice}") from None
        check_types(function, given)
        return function(*arguments, **keywords)

    return typing.cast(F, call)


def check_types(annotated: Any, values: dict[str, Any]) -> None:
    for name, hint in typing.get_type_hints(annotated).items():
        if name in values and not _fits(values[name], hint):
            raise UserError(f"`{name}` should be {_describe(hint)}, not {brief(values[name])}.")


def _parts(hint: Any) -> tuple[Any, tuple]:
    hint = hint.__value__ if isinstance(hint, typing.TypeAliasType) else hint
    return typing.get_origin(hint) or hint, typing.get_args(hint)


def _fits(value: Any, hint: Any) -> bool:
    origin, inner = _parts(hint)
    if hint is Any:
        return True
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, each) for each in inner)
    if origin is Literal:
        return isinstance(value, str) and value in inner
    if origin is collections.abc.Mapping:  # A pandas Series too.
        return hasattr(value, "items") and all(_fits(each, inner[1]) for _, each in value.items())
    if origin in _LISTS:
        value = np.asarray(value) if hasattr(value, "__array__") else value
        is_keyed = isinstance(value, dict) and inner[0] is not str
        if is_keyed or isinstance(value, str | bytes) or not np.iterable(value):
            return False
        if not isinstance(value, collections.abc.Sized):  # A look would use a generator up.
            return origin is collections.abc.Iterable
        if origin is tuple:
            return len(value) == len(inner) and all(map(_fits, value, inner))
        return all(_fits(each, inner[0]) for each in value)
    if origin in (int, float) and isinstance(value, bool):
        return False
    return isinstance(value, _KINDS.get(origin, (origin,))[0])


def _describe(hint: Any) -> str:
    origin, inner = _parts(hint)
    if origin in (types.UnionType, typing.Union):
        return " or ".join(dict.fromkeys(map(_describe, inner)))
    if origin is Literal:
        return " or ".join(map(repr, inner))
    if origin is tuple:
        return "a pair"
    if origin in _LISTS:
        return f"a list (each {_describe(inner[0])})"
    return _KINDS.get(origin, (None, f"a {origin.__name__}"))[1]
