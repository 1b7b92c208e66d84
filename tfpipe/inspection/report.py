"""`tfpipe inspect`: what a folder of shards holds, as data and as text."""

import json
from typing import Any

import numpy as np
import pyarrow as pa

from tfpipe.features.classes import Categorical
from tfpipe.features.picture import Picture
from tfpipe.features.text import Text
from tfpipe.inspection import plotting
from tfpipe.plumbing import storage
from tfpipe.plumbing.arguments import checked
from tfpipe.plumbing.errors import UserError, brief, listing
from tfpipe.shards import lengths, records
from tfpipe.shards.manifest import SKIPPED, Manifest, Split
from tfpipe.shards.parsing import Examples
from tfpipe.tokenizer import bundle

_PERCENTILES = (50, 90, 99, 100)
_SAMPLE_ROWS = 3
_CLASSES_SHOWN = 30


@checked
def inspect(shards: storage.PathLike, *, plot: storage.PathLike | None = None) -> dict[str, Any]:
    """Each split's size, classes, lengths and first rows. `plot` names a PNG file to draw."""
    if plot is not None and not storage.as_path(plot).lower().endswith(".png"):
        raise UserError(f"The plot is a PNG picture, but {plot} does not end in .png.")
    from tfpipe.tokenizer.encoder import decoder_of

    folder = storage.absolute(shards)
    manifest = Manifest.read(folder)
    decoders = {
        name: decoder_of(bundle.read_bundle(storage.join(folder, feature.stored_in)))
        for name, feature in manifest.spec.features.items()
        if isinstance(feature, Text) and feature.stored_in
    }
    report = {
        "features": {name: feature.to_dict() for name, feature in manifest.spec.features.items()},
        "skipped_rows": manifest.skipped_rows,
        "splits": {
            name: _describe(manifest, split)
            | {"samples": _samples(folder, manifest, split, decoders)}
            for name, split in manifest.splits.items()
        },
    }
    if plot is not None:
        storage.write(storage.absolute(plot), plotting.draw(folder, manifest, report))
    return report


def _describe(manifest: Manifest, split: Split) -> dict[str, Any]:
    features: dict[str, Any] = manifest.spec.features
    described: dict[str, Any] = {
        "rows": split.rows,
        "shards": len(split.shards),
        "bytes": sum(file.bytes for file in split.shards),
        "classes": {
            name: dict(zip(features[name].names, counts, strict=True))
            for name, counts in split.class_counts.items()
        },
    }
    if split.unlabelled:
        described["unlabelled"] = split.unlabelled
    if max(split.cell_folds) and (folds := manifest.spec.folds):
        sizes = np.bincount(split.cell_folds, split.cell_counts, folds.count).astype(int)
        described["folds"] = sizes[: folds.count].tolist()
        described["rows_in_no_fold"] = int(sizes[folds.count :].sum())
        described["fold_names"] = list(folds.names)
    if split.lengths[-1]:
        ranks = np.searchsorted(
            np.cumsum(split.length_counts), np.array(_PERCENTILES) * split.rows / 100
        )
        widths = lengths.choose_widths(split)
        described |= {
            "length_percentiles": {
                str(p): split.lengths[n] for p, n in zip(_PERCENTILES, ranks, strict=True)
            },
            "truncated_share": {
                name: tallies["truncated"] / split.rows
                for name, tallies in split.tallies.items()
                if "truncated" in tallies
            },
            "buckets": widths,
            "padding_share": lengths.padding_share(split, widths),
        }
    return described


def _samples(folder: str, manifest: Manifest, split: Split, decoders: dict) -> list[dict[str, Any]]:
    path = storage.join(folder, split.shards[0].path)
    try:
        examples = Examples(next(records.read_groups(path))[:_SAMPLE_ROWS])
    except records.Damaged as error:
        raise UserError(f"{path} {error}.") from None
    rows = pa.table(examples.columns()[1]).to_pylist()
    return [
        {name: _shown(manifest, name, row.get(name, []), decoders) for name in split.features}
        for row in rows
    ]


def _shown(manifest: Manifest, name: str, values: list, decoders: dict) -> Any:
    feature = manifest.spec.features[name]
    if name in decoders:
        return decoders[name](values)
    if isinstance(feature, Picture):
        return f"<{sum(map(len, values)):,} bytes>"
    if isinstance(feature, Categorical) and not manifest.all_files()[0].is_adopted:
        values = [feature.names[number] for number in values]
    values = [each.decode(errors="replace") if isinstance(each, bytes) else each for each in values]
    values = json.loads(json.dumps(values), parse_constant=str)  # NaN is not JSON.
    return values[0] if len(values) == 1 and feature.kind != "multilabel" else values


def summary(manifest: Manifest) -> str:
    """What `shard` and `adopt` print."""
    splits = {name: _describe(manifest, split) for name, split in manifest.splits.items()}
    return as_text({"skipped_rows": manifest.skipped_rows, "splits": splits})


def as_text(report: dict[str, Any]) -> str:
    lines = []
    for name, split in report["splits"].items():
        shards = f"{split['shards']:,} shard{'s' * (split['shards'] > 1)}"
        lines.append(f"{name}: {split['rows']:,} rows in {shards}, {split['bytes'] / 1e6:,.1f} MB")
        for feature, counts in split["classes"].items():
            shown = [f"{brief(key)} {n:,} ({n / split['rows']:.1%})" for key, n in counts.items()]
            more = f", and {len(shown) - _CLASSES_SHOWN:,} more" * (len(shown) > _CLASSES_SHOWN)
            lines.append(f"  {feature}: {', '.join(shown[:_CLASSES_SHOWN])}{more}")
        for feature in split.get("unlabelled", []):
            lines.append(f"  {feature}: unlabelled, since its column holds only a placeholder")
        if "folds" in split:
            lines.append(f"  rows in each fold: {split['folds']}")
            if split["rows_in_no_fold"]:
                lines[-1] += f", and {split['rows_in_no_fold']:,} that only train"
            if any(name != str(n) for n, name in enumerate(split["fold_names"])):
                lines.append(f"  folds 0, 1, ... are those of {listing(split['fold_names'])}")
        if "buckets" in split:
            percentiles = (f"{key}%: {value}" for key, value in split["length_percentiles"].items())
            cuts = (
                f"{share:.1%} of {key} truncated" for key, share in split["truncated_share"].items()
            )
            lines.append(f"  tokens by percentile: {', '.join(percentiles)}; {', '.join(cuts)}")
            lines.append(
                f"  buckets: {split['buckets']}, with {split['padding_share']:.1%} padding"
            )
        for row in split.get("samples", []):
            lines.append("  | " + ", ".join(f"{key}={brief(value)}" for key, value in row.items()))
    if report["skipped_rows"]:
        lines.append(
            f"Rows skipped: {report['skipped_rows']:,}. {SKIPPED} gives each one's reason."
        )
    return "\n".join(lines)
