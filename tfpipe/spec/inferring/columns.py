"""What a column holds, as far as its name and a sample of its cells tell."""

import functools
import posixpath
import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tfpipe.features.classes import as_number, is_gap
from tfpipe.features.files import is_content
from tfpipe.features.multilabel import items_in
from tfpipe.features.numeric import DEFAULT_BINS
from tfpipe.plumbing.errors import UserError, brief

LABEL_WORDS = {"label", "labels", "target", "class", "y"}

_ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "idx", "unnamed", "names"}
# These name a measurement as often as an id, so the values must decide.
_NUMBERING_WORDS = {"index", "key", "no", "nr", "nbr", "num", "number", "mrn", "code"}
_CLASS_WORDS = {"label", "class", "category", "id", "code", "type", "species", "topic"}
_GROUP_WORDS = {"patient", "study", "subject", "user", "author", "speaker", "session", "customer"}
# Written after the label was known, or beside it.
_TELLTALE_WORDS = {"explanation", "rationale", "justification", "selected", "annotation"}
_TELLTALE_WORDS |= {"prediction", "predicted", "pred", "gold", "fold", "kfold", "split", "parse"}
_NUMBER = re.compile(r"(?i)[+-]?(\d+([,.]\d{2,3})*?([,.]\d*)?|\.\d+)(e[+-]?\d+)?|true|false")
_DOTTED = re.compile(r"\d+(\.\d+){3}|\d\d?\.\d\d?\.\d+")  # An IP address, or a date.
_FRACTION = re.compile(r"[+-]?\d*[.,]\d*[1-9]\d*")
_DATE = re.compile(
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d\d?:\d\d"
    r"|(\w{3,9},? )?(\d\d? \w{3,9}|\w{3,9} \d\d?),? \d{4})\b(?!\.\d{1,3}$).{0,25}"
)
_AMOUNT = re.compile(r"[+-]?[$€£¥] ?[\d,.]+|[+-]?[\d,.]+ ?[%$€£¥]")
_SERIES = re.compile(r"[\[(]?([+-]?[\d.]+(e[+-]?\d+)?[ ,;]+){3}[\d ,;.e+-]*[\])]?")
_MOST_CATEGORIES = 100
_MOST_NUMBERED_CLASSES = 20


def words_in(name: str) -> list[str]:
    """`PatientID` and `patient_id` both give patient and id."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


@dataclass(frozen=True)
class Profile:
    name: str
    cells: list

    @functools.cached_property
    def filled(self) -> list[str]:
        """The cells of text that are no gaps."""
        return [c for c in self.cells if isinstance(c, str) and (c == "-1" or not is_gap(c))]

    @functools.cached_property
    def counts(self) -> Counter[str]:
        return Counter(self.filled)

    @property
    def holds_lists(self) -> bool:
        return any(isinstance(cell, list) for cell in self.cells)

    @property
    def holds_files(self) -> bool:
        first = next(filter(None, self.cells), "")
        return isinstance(first, bytes) or (isinstance(first, str) and is_content(first))

    @property
    def suffix(self) -> str:
        """Of the file that its first cell seems to name."""
        return posixpath.splitext(self.filled[0])[1].lower() if self.filled else ""

    @functools.cached_property
    def is_numeric(self) -> bool:
        """A few stray cells do not make it text. The converter then names them."""
        strays = [c for c in self.counts if not _NUMBER.fullmatch(c) or _DOTTED.fullmatch(c)]
        is_spread = len(self.counts) > _MOST_NUMBERED_CLASSES
        return bool(self.counts) and (
            not strays
            or (is_spread and 50 * sum(self.counts[c] for c in strays) <= len(self.filled))
        )

    @property
    def is_flag(self) -> bool:
        return {*map(as_number, self.counts)} <= {"0", "1", "-1"}

    @property
    def is_category(self) -> bool:
        return 1 < len(self.counts) <= min(_MOST_CATEGORIES, len(self.filled) / 2)

    @property
    def is_unique(self) -> bool:
        return len(self.counts) == len(self.cells)

    @functools.cached_property
    def mean_length(self) -> float:
        return float(np.mean([len(cell.encode(errors="replace")) for cell in self.filled] or [0]))

    @property
    def is_named_as_id(self) -> bool:
        words = words_in(self.name)
        is_joined = len(words) == 1 and words[0].removesuffix("id") in _GROUP_WORDS
        is_numbering = words and words[-1] in _NUMBERING_WORDS
        if is_numbering and not any(map(_FRACTION.fullmatch, self.counts)):
            names_person = not _GROUP_WORDS.isdisjoint(words)
            return names_person or len(self.counts) > 0.9 * len(self.cells)
        return bool({*words[:1], *words[-1:]} & _ID_WORDS) or is_joined

    @functools.cached_property
    def is_id(self) -> bool:
        if self.is_named_as_id:
            return not self.is_prose
        if not (self.is_unique and len(self.cells) >= 20):
            return False
        if self.is_numeric:  # Row numbers rise, or leave few numbers out.
            whole = [int(cell) for cell in self.filled if cell.isdecimal()]
            return len(whole) == len(self.cells) and (
                whole == sorted(whole) or max(whole) - min(whole) < 2 * len(whole)
            )
        return all(re.fullmatch(r"[\w.:/-]*\d[\w.:/-]*", cell, re.ASCII) for cell in self.filled)

    @property
    def is_group(self) -> bool:
        names_person = not _GROUP_WORDS.isdisjoint(
            w.removesuffix("id") for w in words_in(self.name)
        )
        is_named = names_person and (self.is_named_as_id or len(words_in(self.name)) == 1)
        return is_named and len(self.filled) == len(self.cells) > len(self.counts) >= 20

    @functools.cached_property
    def is_prose(self) -> bool:
        """Cells of several words, or of a script that has no spaces."""
        wordy = [cell for cell in self.filled if " " in cell or not cell.isascii()]
        return 2 * len(wordy) > len(self.filled) and self.mean_length >= 12 and not self._form

    @property
    def is_text(self) -> bool:
        """Of any kind, such as names or chemical formulas."""
        return len(self.counts) > 1 and not (self.is_numeric or self.is_category or self._form)

    @functools.cached_property
    def _form(self) -> str:
        """What it holds, if that is neither text nor a plain number."""
        forms = {
            "dates or times": _DATE,
            "addresses": _DOTTED,
            "numbers with a unit": _AMOUNT,
            "lists of numbers": _SERIES,
        }
        cells = self.filled[:100]
        return next((n for n, f in forms.items() if cells and all(map(f.fullmatch, cells))), "")

    def name_with_reason(self, reason: str = "") -> str:
        """For a column that is not read."""
        reason = "an id" if self.is_id else reason or self._form
        return brief(self.name) + f" ({reason})" * bool(reason)

    def betrays(self, target: "Profile") -> bool:
        """Whether it is likely another label, which a model must not read."""
        words = set(words_in(self.name))
        if words & (LABEL_WORDS - {"y", "class"} | _TELLTALE_WORDS):
            return True
        own = set(words_in(target.name))
        if own and own <= words and not self.is_prose:
            return True
        # Each of its few values goes with one class.
        pairs = {(str(a), str(b)) for a, b in zip(self.cells, target.cells, strict=True)}
        values = {value for value, _ in pairs}
        is_few = len(values) <= min(5 * len(target.counts), len(self.cells) / 10)
        return is_few and len(pairs) == len(values)

    def as_target(self, may_lack: bool) -> tuple[dict[str, Any], str]:
        """Its feature, and why."""
        feature, reason = self._as_target()
        if may_lack and feature["kind"] != "multilabel":
            feature["missing"] = True if feature["kind"] == "label" else "nan"
        return feature, reason

    def _as_target(self) -> tuple[dict[str, Any], str]:
        if self.holds_lists or any(re.fullmatch(r"\[.*\]", cell) for cell in self.filled[:20]):
            return {"kind": "multilabel"}, "the target: its cells are lists"
        if separator := self._separator():
            return {"kind": "multilabel", "separator": separator}, "the target: several a cell"
        if self.is_numeric and not self.is_flag:
            values = [as_number(cell) for cell in self.counts]
            fractions = [value for value in values if not value.lstrip("-").isdigit()]
            are_scores = all(re.fullmatch(r"[01]|0?\.\d+|\d(\.\d+)?e-\d+", v) for v in values)
            if (
                fractions
                and are_scores
                and min(map(float, values)) < 0.5 <= max(map(float, values))
            ):
                return {"kind": "label", "threshold": 0.5}, "the target: scores, cut at 0.5"
            is_spread = fractions or 2 * len(values) > len(self.cells) or not self._numbers_classes
            if is_spread and len(values) > _MOST_NUMBERED_CLASSES:
                return {"kind": "number", "bins": DEFAULT_BINS}, "the target: amounts"
        elif len(self.cells) >= 20 and len(self.counts) > 0.9 * len(self.cells):
            raise UserError(f"Nearly every row has its own {self.name!r}, so it names no classes.")
        return {"kind": "label"}, "the target"

    @property
    def _numbers_classes(self) -> bool:
        """Of whole numbers: by its name, or as they count up from 0 or 1, unlike prices or ages."""
        values = [int(as_number(cell)) for cell in self.counts]
        is_named = not {*words_in(self.name)}.isdisjoint(_CLASS_WORDS)
        return is_named or (min(values) <= 1 and max(values) < 2 * len(values))

    def _separator(self) -> str | None:
        """One that divides cells into classes which also occur alone."""
        for separator in "|;, ":
            joined = [cell for cell in self.counts if separator in cell]
            parts = {part for cell in joined for part in items_in(cell, separator)}
            is_fraction = separator == "," and self.is_numeric and len(parts - {*self.counts}) > 0
            # Two words are as likely one class, such as "medium low".
            is_phrase = separator == " " and not all(map(str.isdecimal, parts))
            is_phrase &= all(len(cell.split()) < 3 for cell in joined)
            if (
                len(joined) > 1
                and not (is_fraction or is_phrase)
                and 4 * len(parts & {*self.counts}) >= 3 * len(parts)
            ):
                return separator
        return None

    def as_table_input(self) -> dict[str, Any] | None:
        if self.is_numeric and len(self.counts) > 1:
            return {"kind": "number", "missing": "nan"}
        if not self.is_category:
            return None
        # One spelling of each, which the others then match.
        names = sorted({name.casefold(): name for name in sorted(self.counts)}.values())
        return {"kind": "label", "classes": [*names, "(other)"], "other": "(other)"}
