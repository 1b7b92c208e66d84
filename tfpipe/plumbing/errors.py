"""The one error that a user's mistake raises, and the wording that such errors share."""

import difflib
import errno
import math
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)


class UserError(ValueError):
    """Something the caller can fix. The command prints it and exits with status 2."""


class MissingOptions(UserError):
    def __init__(self, options: dict[str, str]) -> None:
        """Each option's flag, and what it takes."""
        self.options = options
        super().__init__("Give " + ", and ".join(f"{k} ({v})" for k, v in options.items()) + ".")


def brief(value: object, limit: int = 60) -> str:
    """A repr, so that control characters in users' text never reach the terminal."""
    text = repr(value) if isinstance(value, str | bytes) else reprlib.repr(value)
    return text if len(text) <= limit else text[: limit - 3] + "..."


def listing(values: Iterable[object], limit: int = 20) -> str:
    shown = [brief(value) for value in values]
    more = f" and {len(shown) - limit} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + more or "none"


def suggest(name: object, known: Collection[str]) -> str:
    close = difflib.get_close_matches(str(name).lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {listing(known)}."


def check_choice(what: str, name: object, known: Collection[str]) -> None:
    if name not in known:
        raise UserError(f"Unknown {what} {brief(name)}. {suggest(name, known)}")


def check_range(least: float, most: float, **values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not least <= value <= most:
            limits = f"at least {least}" if most == math.inf else f"from {least} to {most:,}"
            raise UserError(f"`{name}` must be {limits}, not {brief(value)}.")


@contextmanager
def plain_disk_errors(where: str) -> Iterator[None]:
    """TensorFlow, h5py and safetensors wrap the system's error in their own. This unwraps it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        for code in _DISK_ERRORS:
            if os.strerror(code) in str(error) and not getattr(error, "filename", None):
                named = re.search(rf"(?:^| )(/[^;}}\n]*); {os.strerror(code)}", str(error))
                raise OSError(code, os.strerror(code), named[1] if named else where) from None
        raise


def require_extra(extra: str, module: str) -> None:
    if find_spec(module) is None:
        raise UserError(
            f"This needs the package {module!r}. "
            f'In the tfpipe checkout, run: pip install ".[{extra}]"'
        )
