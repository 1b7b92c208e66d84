"""From samples of the data to a spec: the target, the inputs, an id and a holdout."""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from tfpipe.converter.readers.block import find_columns
from tfpipe.converter.readers.folder import TEXT_TYPES, data_files
from tfpipe.features.picture import PICTURE_TYPES
from tfpipe.plumbing import options, storage
from tfpipe.plumbing.errors import MissingOptions, UserError, listing, suggest
from tfpipe.recipe import SAME_INPUTS, rejoined
from tfpipe.spec.inferring import pretrained
from tfpipe.spec.inferring.columns import LABEL_WORDS, Profile
from tfpipe.spec.inferring.named_files import locate
from tfpipe.spec.inferring.sampling import sample_of
from tfpipe.spec.schema import RESERVED_NAMES, Source

_MOST_HELD_OUT = 20_000
_FILES_TRIED = 300
_NO_CLASS_FOLDERS = {"unsup", "unlabeled", "unlabelled"}
# Shorter text, such as a passenger's name, does not outweigh a table's other columns.
_TELLING_TEXT_BYTES = 40


@dataclass
class Proposal:
    base: str
    splits: dict[str, dict[str, Any]]
    model: str | None
    """The user's choice of tokenizer, if any."""
    features: dict[str, dict[str, Any]] = field(default_factory=dict)
    holdout: dict[str, Any] | None = None
    reasons: dict[str, str] = field(default_factory=dict)
    """By feature."""
    unused: list[str] = field(default_factory=list)
    inherited: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The inputs of the run that a later stage starts from."""

    def add(
        self, name: str, feature: dict[str, Any], reason: str, column: str | None = None
    ) -> str:
        """Returns the feature's name, which is another if `name` is not free."""
        column = column or name
        while name in self.features or name in RESERVED_NAMES:
            name += "_"
        if name != column and "columns" not in feature:
            feature = feature | {"column": column}
            if feature["kind"] == "string":
                feature["shown_as"] = column
        self.features[name], self.reasons[name] = feature, reason
        return name

    def hold_out(self, rows: int, target: str, group: str | None = None) -> None:
        if "validation" not in self.splits:
            share = 0.2 if rows < 10_000 else float(f"{min(0.1, _MOST_HELD_OUT / rows):.1g}")
            self.holdout = {"validation": share, "stratify": target}
            self.holdout |= {"group_by": group} if group else {}

    def add_text(self, columns: dict[str, list[str]], others: list[list[str]], **more: Any) -> None:
        """`others` are the texts of each other split."""
        model, language = pretrained.text_model(
            list(map(" ".join, zip(*columns.values(), strict=True))), *others
        )
        length, whole = pretrained.max_length(self.model or model, list(columns.values()))
        feature = {"kind": "text", "tokenizer": self.model or model, "max_length": length, **more}
        reason = f"the input: {language}; {whole:.0%} of the rows fit whole"
        if len(columns) > 1:
            self.add("text", feature | {"columns": list(columns)}, reason)
        else:
            self.add("text" if more else next(iter(columns)), feature, reason, next(iter(columns)))

    def inherit(self) -> bool:
        for name, feature in self.inherited.items():
            self.add(name, feature, "the input, as in the earlier run")
        return bool(self.inherited)

    def add_picture(self, column: str, is_dicom: bool) -> None:
        kind = "dicom" if is_dicom else "image"
        self.add("image", {"kind": kind, "size": 224}, "the input", column)

    def add_files(self, column: str, paths: list[str]) -> None:
        """Pictures or texts, whichever most of `paths` name."""
        suffix = Counter(posixpath.splitext(path)[1].lower() for path in paths).most_common(1)[0][0]
        tried = paths[:: 1 + len(paths) // _FILES_TRIED]
        if suffix in PICTURE_TYPES:
            self.add_picture(column, suffix == ".dcm")
            return
        tried = [path for path in tried if storage.exists(storage.join(self.base, path))]
        starts = [storage.read(storage.join(self.base, path))[:8000] for path in tried]
        if any(b"\0" in start for start in starts):
            self.add_picture(column, starts[0][128:132] == b"DICM")
        else:
            self.add_text(
                {column: [s.decode(errors="replace") for s in starts]}, [], from_file=True
            )


def for_folder(proposal: Proposal, target: str | None) -> None:
    folder = proposal.splits["train"]["folder"]
    root = storage.join(proposal.base, folder)
    names = max(data_files(root, holds_text=False), data_files(root, holds_text=True), key=len)
    pictures = [name for name in names if name.lower().endswith(PICTURE_TYPES)]
    names = pictures or names
    if len({name.partition("/")[0] for name in names if "/" in name}) < 2:
        raise UserError(
            f"{root} holds neither shards, nor a table, nor a folder of files for each class."
        )
    if loose := [name for name in names if "/" not in name]:
        raise UserError(f"{listing(loose, 3)} in {root} lie in no class's folder. Move them.")
    if no_class := {name.partition("/")[0] for name in names} & _NO_CLASS_FOLDERS:
        raise UserError(
            f"{listing(no_class)} in {root} seems to hold files without a class. Move it away, or "
            "write a spec whose `folder` lists the classes' folders."
        )
    label = proposal.add(target or "label", {"kind": "label"}, "the target", "folder")
    proposal.add("path", {"kind": "string"}, "passed through to predictions")
    if not proposal.inherit():
        proposal.add_files("path", [storage.join(folder, name) for name in names])
    proposal.hold_out(len(names), label)


def for_table(
    proposal: Proposal, targets: tuple[str, ...], inputs: Sequence[str], weight: str | None
) -> None:
    samples = {
        split: sample_of(
            options.build(Source, source, "The data"),
            proposal.base,
            [*(targets or LABEL_WORDS - {"y"}), *inputs],
        )
        for split, source in proposal.splits.items()
    }
    sample = samples.pop("train")
    profiles = {name: Profile(name, cells) for name, cells in sample.columns.items()}
    targets = rejoined(targets, profiles) or (_find_target(list(profiles)),)
    goals = [profiles.pop(_find(name, list(profiles))) for name in targets]
    # With several targets, a row that lacks one still teaches the others.
    label, *_ = [
        proposal.add(name, *goal.as_target(may_lack=len(goals) > 1))
        for name, goal in zip(targets, goals, strict=True)
    ]
    if weight:
        if (column := _find(weight, list(profiles))) not in find_columns(profiles, inputs):
            del profiles[column]
        proposal.add(weight, {"kind": "number"}, "each row's weight")
    # What a later split lacks cannot be read at prediction.
    usable = [
        each
        for each in profiles.values()
        if all(find_columns([each.name], list(other.columns)) for other in samples.values())
    ]
    if inputs:
        candidates = [profiles[_find(name, list(profiles))] for name in inputs]
    else:
        candidates = [each for each in usable if not any(map(each.betrays, goals))]
    others = {
        split: {
            n: list(other.columns.values())[k]
            for n, k in find_columns(profiles, list(other.columns)).items()
        }
        for split, other in samples.items()
    }
    if proposal.inherit():
        columns = {column for each in proposal.inherited.values() for column in each["columns"]}
        if inputs and {each.name for each in candidates} != columns:
            raise UserError(SAME_INPUTS.format(listing(sorted(columns))))
        read = [each for each in usable if each.name in columns]
    else:
        read = _add_inputs(proposal, candidates, others, is_given=bool(inputs))
        for each in candidates if inputs else []:
            if each not in read and (feature := each.as_table_input()):
                proposal.add(each.name, feature, "read beside it")
                read.append(each)
    ids = sorted(
        (p for p in usable if p.is_id), key=lambda p: (not p.is_unique, not p.is_named_as_id)
    )
    kept = ids[:1] or [
        each for each in read if each.suffix in (*PICTURE_TYPES, *TEXT_TYPES) and not each.is_prose
    ]
    for each in kept:
        proposal.add(each.name, {"kind": "string"}, "passed through to predictions")
    group = next((each.name for each in profiles.values() if each.is_group), None)
    proposal.hold_out(sample.rows, label, group)
    used = {each.name for each in (*read, *kept)}
    proposal.unused = [
        each.name_with_reason("likely another label" * any(map(each.betrays, goals)))
        for name, each in profiles.items()
        if name not in used
    ]


def _find(name: str, columns: list[str]) -> str:
    if not (found := find_columns([name], columns)):
        raise UserError(
            f"The table has no column {name!r}. {suggest(name, columns)} "
            "A file without a header needs a spec, with `header`."
        )
    return columns[found[name]]


def _find_target(columns: list[str]) -> str:
    likely = [name for name in columns if name.strip().lower() in LABEL_WORDS]
    if len(likely) != 1:
        raise MissingOptions({"--target": f"the column to predict, of {listing(columns)}"})
    return likely[0]


def _add_inputs(
    proposal: Proposal,
    candidates: list[Profile],
    others: dict[str, dict[str, list]],
    is_given: bool,
) -> list[Profile]:
    """Pictures come before text, and text before numbers and categories. Returns those taken."""
    free = [each for each in candidates if is_given or not each.is_id]
    prose = [each for each in free if each.is_prose]
    for each in candidates:
        if each.holds_files:
            first = next(filter(None, each.cells))
            proposal.add_picture(each.name, first[128:132] == b"DICM")
            return [each]
        names_file = each.suffix in (*PICTURE_TYPES, *TEXT_TYPES)
        if (names_file or (each.is_id and not prose)) and _add_named_files(proposal, each, others):
            return [each]
    tabular = {each.name: found for each in free if (found := each.as_table_input())}
    # A few phrases that recur are a category, unless nothing else is text.
    texts = [each for each in prose if not each.is_category] or prose
    # Flags do not count: beside text they are mostly further labels.
    measures = sum(not each.is_flag for each in free if each.name in tabular and each not in texts)
    if is_given:
        texts = [each for each in free if each.is_prose or each.name not in tabular]
    elif measures > 2:
        texts = [each for each in texts if each.mean_length >= _TELLING_TEXT_BYTES] and texts
    elif not (texts or measures):
        texts = sorted((p for p in free if p.is_text), key=lambda p: -p.mean_length)[:1]
    if texts:
        proposal.add_text(
            {each.name: list(map(str, each.cells)) for each in texts},
            [[str(cell) for each in texts for cell in own[each.name]] for own in others.values()],
        )
        return texts
    if not tabular:
        unread = ", ".join(each.name_with_reason() for each in candidates[:20]) or "none"
        raise UserError(
            f"No column is text, a picture, a number or a category. Besides labels there is: "
            f"{unread}. Name the --inputs; a key within a key needs a spec, with `column: a.b`."
        )
    for name, feature in tabular.items():
        proposal.add(name, feature, "the inputs")
    return [each for each in free if each.name in tabular]


def _add_named_files(
    proposal: Proposal, column: Profile, others: dict[str, dict[str, list]]
) -> bool:
    """The cells may be whole paths, or names and ids of files in a folder beside the table."""
    if not (found := locate(proposal.base, column.filled, "train")):
        return False
    paths = [cell.join(found) for cell in column.filled]
    if found == ("", ""):
        proposal.add_files(column.name, paths)
        return True
    name = f"{column.name} as a path"
    for split, source in proposal.splits.items():
        cells = list(map(str, others[split][column.name])) if split in others else []
        place = (cells and locate(proposal.base, cells, split)) or found
        source["derive"] = {name: f"{{{column.name}}}".join(place)}
    proposal.add_files(name, paths)
    return True
