"""What each label's classes are, and which splits hold only a placeholder for it.

Only whole columns can tell, so a first encoding lets doubtful cells through. If any turn out to
be wrong, the rows are encoded again with the classes listed, which names or skips each.
"""

from dataclasses import dataclass, replace

from tfpipe.converter.chunk_encoding import Summary
from tfpipe.features.classes import Categorical, is_gap
from tfpipe.plumbing.errors import UserError, listing
from tfpipe.spec.schema import Spec

Choices = dict[str, dict[str, list[str]]]
"""By split and feature: the distinct cells."""


@dataclass(frozen=True)
class Labelling:
    spec: Spec
    """With every label's `classes`."""
    unlabelled: dict[str, list[str]]
    """By split, the features that it holds only a placeholder for."""
    has_bad_cells: bool


def settle(spec: Spec, chunks: list[Summary], choices: Choices) -> Labelling:
    features, has_bad_cells = dict(spec.features), False
    unlabelled: dict[str, list[str]] = {split: [] for split in choices}
    for name, given in spec.features.items():
        if not isinstance(given, Categorical):
            continue
        own = {split: each[name] for split, each in choices.items() if name in each}
        named = next((c.class_names[name] for c in chunks if name in c.class_names), None)
        training = [cell for split in own if spec.is_training(split) for cell in own[split]]
        feature = replace(given, classes=given.classes or tuple(named or ()) or None)
        feature = feature.with_classes(training)
        for split in [split for split in own if not spec.is_training(split)]:
            doubts = [c.doubts[name] for c in chunks if c.split == split and name in c.doubts]
            words = {word for words, _ in doubts for word in words}
            is_open = not (given.classes or named) and _describes_sources(spec, feature)
            if _is_placeholder(feature, words, own[split], is_open):
                unlabelled[split].append(name)
                del own[split]
                continue
            has_bad_cells |= not all(is_clean for _, is_clean in doubts)
            if not (given.classes or named):
                feature = _with_further_classes(feature, split, own[split], is_open)
        values = [v for cells in own.values() for cell in cells for v in feature.members(cell)]
        has_bad_cells |= -1 in feature.number_of(values)
        features[name] = feature
    return Labelling(replace(spec, features=features), unlabelled, has_bad_cells)


def _describes_sources(spec: Spec, feature: Categorical) -> bool:
    """Whether it is no target but, like the language of a file, differs between splits."""
    sources = [
        each for split in spec.splits if spec.is_training(split) for each in spec.splits[split]
    ]
    return len(feature.names) < 2 or any(feature.columns[0] in each.constants for each in sources)


def _is_placeholder(feature: Categorical, words: set[str], cells: list[str], is_open: bool) -> bool:
    """`words` are some of the split's cells as written, and `cells` all, as they were read."""
    if all(map(is_gap, words)) and max(feature.number_of(list(words))) < 0:
        return True
    if len(words) > 1 or is_open:
        return False
    if len(feature.columns) > 1:  # A sample submission's 0.5.
        return feature.threshold is None and not words <= {"0", "1"}
    return (
        max(feature.number_of([v for cell in cells for v in feature.members(cell)]), default=0) < 0
    )


def _with_further_classes(
    feature: Categorical, split: str, cells: list[str], is_open: bool
) -> Categorical:
    """Classes that training lacks come after its own, so that those keep their numbers."""
    values = sorted({value for cell in cells for value in feature.members(cell)})
    numbers = dict(zip(values, feature.number_of(values), strict=True))
    foreign = [value for value in values if numbers[value] < 0 and not is_gap(value)]
    if foreign and not is_open and max(numbers.values()) < 0:
        raise UserError(
            f"In split {split!r}, {feature.name!r} holds {listing(foreign, 5)}, but training "
            f"has {listing(feature.names, 5)}. Spell the classes alike, or list all in `classes`."
        )
    # A third class would change what a model of two predicts, and is most often a slip.
    is_binary = feature.kind == "label" and len(feature.names) == 2
    if not foreign or getattr(feature, "flags", False) or (is_binary and not is_open):
        return feature
    plain = replace(feature, classes=None).with_classes([*feature.names, *foreign]).names
    further = [name for name, n in zip(plain, feature.number_of(list(plain)), strict=True) if n < 0]
    return replace(feature, classes=(*feature.names, *further))
