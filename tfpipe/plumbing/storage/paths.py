"""Paths and URIs as text."""

import os
import posixpath

PathLike = str | os.PathLike[str]


def is_remote(path: str) -> bool:
    return "://" in path


def is_streamable(path: str) -> bool:
    """Whether TensorFlow, which reads the loader's records, has its file system."""
    return path.startswith("gs://") or not is_remote(path)


def as_path(path: PathLike) -> str:
    text = os.fspath(path).removeprefix("file://")
    return _tidy(text) if is_remote(text) else os.path.expanduser(text)


def absolute(path: PathLike) -> str:
    text = as_path(path)
    return text if is_remote(text) else os.path.abspath(text)


def join(folder: str, name: str) -> str:
    path = name if is_remote(name) else posixpath.join(folder, name)
    return _tidy(path) if is_remote(path) else path


def split_uri(uri: str) -> tuple[str, str]:
    """`gs://bucket/a/b` -> `gs://bucket` and `a/b`. A `%`, `?` or `#` is part of the name."""
    scheme, _, rest = uri.partition("://")
    bucket, _, name = rest.partition("/")
    return f"{scheme}://{bucket}", name


def _tidy(uri: str) -> str:
    """A bucket would take `.`, `..` and a doubled slash for parts of a name."""
    root, name = split_uri(uri)
    return root + posixpath.normpath(f"/{name.lstrip('/')}").rstrip("/")
