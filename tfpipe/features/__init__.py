"""The feature kinds. Each file holds one kind's options, its encoding and its decoding.

Only `fields` and `decode` touch TensorFlow, and they import it when called.
"""

from collections.abc import Mapping
from typing import Any

from tfpipe.features.base import Feature
from tfpipe.features.dicom import Dicom
from tfpipe.features.image import Image
from tfpipe.features.label import Label
from tfpipe.features.multilabel import Multilabel
from tfpipe.features.numeric import Array, Number
from tfpipe.features.string import String
from tfpipe.features.text import Text
from tfpipe.features.tokens import Tokens
from tfpipe.plumbing import options
from tfpipe.plumbing.errors import UserError, suggest

KINDS: dict[str, type[Feature]] = {
    kind.kind: kind
    for kind in (Text, Tokens, Label, Multilabel, Number, Array, String, Image, Dicom)
}


def parse_feature(name: str, description: Any, where: str) -> Feature:
    if not isinstance(description, Mapping):
        description = {"kind": description}
    given = options.normal_keys(description, where)
    kind = str(given.pop("kind", "")).strip().lower()
    if kind not in KINDS:
        problem = f"unknown kind {kind!r}" if kind else "`kind` is required"
        raise UserError(f"{where}: {problem}. {suggest(kind, KINDS)}")
    if "column" in given and "columns" in given:
        raise UserError(f"{where}: give `column` or `columns`, not both.")
    given.setdefault("columns", given.pop("column", name))
    return options.build(KINDS[kind], {**given, "name": name}, where)
