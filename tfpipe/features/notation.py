"""Numbers as people write them: 1,250.5 and 1.250,5 and 1 250,5.

Each cell is read by itself. Whether 1,234 may be read as a fraction is for its whole column to say.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

Styles = dict[str, tuple[int, int, str]]
"""For each way of writing: how many cells, and the place and text of the first."""

_FRACTION = r"^[+-]?\d*{0}\d+(e[+-]?\d+)?$"
_EITHER = r"^[+-]?[1-9]\d{{0,2}}{0}\d{{3}}$"
_GROUPED = r"^[+-]?\d{{1,3}}({0}\d{{3}})+({0}\d{{3}}|{1}\d+)$"
_SPACED = r"^[+-]?\d{1,3}(\pZ\d{3})+([.,]\d+)?$"
_COMMA, _POINT = ",", r"\."


def _matches(text: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(text, pattern).to_numpy(zero_copy_only=False)


def _without(text: pa.Array, chosen: np.ndarray, mark: str) -> pa.Array:
    return (
        pc.if_else(chosen, pc.replace_substring_regex(text, mark, ""), text)
        if chosen.any()
        else text
    )


def point_styles(text: pa.Array) -> dict[str, np.ndarray]:
    """Of cells that are known to be plain numbers."""
    return {"either point": _matches(text, _EITHER.format(_POINT))}


def to_plain(text: pa.Array, decimal: str | None) -> tuple[pa.Array, dict[str, np.ndarray]]:
    """Lower-case cells with a point as their only mark, and the cells of each style.

    A cell that contradicts a given `decimal` mark is left to fail as no number.
    """
    text = _without(text, _matches(text, _SPACED), r"\pZ")
    styles = point_styles(text) | {
        "either comma": _matches(text, _EITHER.format(_COMMA)),
        "thousands comma": _matches(text, _GROUPED.format(_COMMA, _POINT)) & (decimal != ","),
        "thousands point": _matches(text, _GROUPED.format(_POINT, _COMMA)) & (decimal != "."),
    }
    styles["decimal comma"] = _matches(text, _FRACTION.format(_COMMA)) & ~styles["either comma"]
    text = _without(
        text, styles["thousands comma"] | styles["either comma"] & (decimal == "."), _COMMA
    )
    text = _without(
        text, styles["thousands point"] | styles["either point"] & (decimal == ","), _POINT
    )
    if decimal != ".":
        commas = _matches(text, _FRACTION.format(_COMMA))
        text = pc.if_else(commas, pc.replace_substring(text, ",", "."), text)
    return text, {} if decimal else styles


def disagreement(styles: Styles, leans_to_comma: bool) -> tuple[int, str] | None:
    """The place and description of a cell that its column leaves in doubt.

    `leans_to_comma` is true of a file with semicolons, where one decimal comma is proof enough.
    """

    def count(style: str) -> int:
        return styles.get(style, (0,))[0]

    commas = count("decimal comma") + count("thousands point")
    proof = 0 if leans_to_comma else count("either comma")
    for style, rival, is_doubtful in (
        ("either comma", "decimal comma", commas <= proof or count("thousands comma")),
        ("either point", "decimal comma", commas),
        ("decimal comma", "thousands comma", count("thousands comma")),
    ):
        if count(style) and is_doubtful:
            _, place, cell = styles[style]
            beside = f" beside {styles[rival][2]!r}, so the marks disagree" if count(rival) else ""
            return place, (
                f"holds {cell!r}{beside}: its mark may be decimal or for thousands. Fix any typing "
                "error, and give the source `decimal: ','` or `decimal: '.'`."
            )
    return None
