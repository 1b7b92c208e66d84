"""YAML and plain mappings -> frozen dataclasses, typed by their annotations."""

import dataclasses
import itertools
import math
import os
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

import yaml

from tfpipe.plumbing import storage
from tfpipe.plumbing.errors import UserError, brief, suggest

MAX_YAML_BYTES = 16 << 20
_MAX_YAML_VALUES = 2_000_000
_NULLS = ("", "~", "null")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar as typed: YAML's own guesses turn `no` into False and `007` into 7."""

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > _MAX_YAML_VALUES:
            raise yaml.YAMLError(f"with its aliases it holds over {_MAX_YAML_VALUES:,} values")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{key.value!r} is repeated", key.start_mark)
            seen.add(str(key.value))
        mapping = super().construct_mapping(node, deep)
        merged = mapping.pop("<<", {})
        return {**merged, **mapping}


def _expanded_size(node: yaml.Node, known: dict[int, int]) -> int:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value) // 100
    if id(node) not in known:
        is_mapping = isinstance(node, yaml.MappingNode)
        children = itertools.chain(*node.value) if is_mapping else node.value
        known[id(node)] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[id(node)]


def read_yaml(path: str) -> dict[str, Any]:
    info = storage.info(path)
    if not info.is_file:
        raise UserError(f"{path}: no such file.")
    if info.size > MAX_YAML_BYTES:
        raise UserError(f"{path} is over {MAX_YAML_BYTES >> 20} MB. Is it the YAML file you meant?")
    try:
        content = yaml.load(storage.read(path), _TextLoader)
    except (yaml.YAMLError, RecursionError, TypeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold `key: value` lines, but holds {brief(content)}.")
    return content


def normal_keys(mapping: object, where: str) -> dict[str, Any]:
    """Option names as people type them: `Max-Length` is `max_length`."""
    if not isinstance(mapping, Mapping):
        raise UserError(f"{where} should be a mapping of options, not {brief(mapping)}.")
    return {str(key).strip().lower().replace("-", "_"): value for key, value in mapping.items()}


def build[T](cls: type[T], mapping: object, where: str) -> T:
    """An instance of the dataclass `cls`; `where` opens every error message."""
    given = normal_keys(mapping, where)
    hints = typing.get_type_hints(cls)
    fields = {field.name: field for field in dataclasses.fields(cls)}  # type: ignore[arg-type]
    for key in given:
        if key not in fields:
            raise UserError(f"{where}: unknown key {key!r}. {suggest(key, fields)}")
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory:
            raise UserError(f"{where}: `{name}` is required.")
    values = {key: convert(hints[key], value, f"{where}: `{key}`") for key, value in given.items()}
    try:
        return cls(**values)
    except UserError as error:
        raise UserError(f"{where}: {error}") from None


def convert(hint: Any, value: Any, where: str) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Any:
        return value
    if origin in (types.UnionType, typing.Union):  # Always `X | None`.
        is_null = value is None or (isinstance(value, str) and value.lower() in _NULLS)
        return None if is_null else convert(arguments[0], value, where)
    if origin is Literal:
        word = str(value).strip().lower()
        if word not in arguments:
            raise UserError(f"{where} cannot be {brief(value)}. {suggest(word, arguments)}")
        return word
    if origin is tuple:
        items = value if isinstance(value, list | tuple | range) else [value]
        return tuple(convert(arguments[0], item, where) for item in items)
    if origin is dict:
        if not isinstance(value, Mapping):
            raise UserError(f"{where} should be a mapping, not {brief(value)}.")
        return {str(key): convert(arguments[1], item, where) for key, item in value.items()}
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return value if isinstance(value, hint) else build(hint, value, where)
    return _convert_scalar(hint, value, where)


def _convert_scalar(hint: type, value: Any, where: str) -> Any:
    if value is not None and not isinstance(value, Mapping | list | tuple):
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        try:
            converted = _BOOLEANS[text.lower()] if hint is bool else hint(text)
            if not (isinstance(converted, float) and math.isnan(converted)):
                return converted
        except (KeyError, ValueError):
            pass
    raise UserError(f"{where} should be {_NAMES[hint]}, not {brief(value)}.")
