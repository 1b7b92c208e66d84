"""`tfpipe inspect --plot`: class counts, lengths and a grid of samples."""

import io
from typing import Any

from tfpipe.features.picture import Picture
from tfpipe.shards.manifest import Manifest

_CLASSES_SHOWN = 30
_GRID = (3, 8)


def draw(folder: str, manifest: Manifest, report: dict[str, Any]) -> bytes:
    """The training split, or else the first."""
    import matplotlib
    from matplotlib.figure import Figure

    name = "train" if "train" in manifest.splits else next(iter(manifest.splits))
    split, described = manifest.splits[name], report["splits"][name]
    pictures = [key for key, each in manifest.spec.features.items() if isinstance(each, Picture)]
    charts = len(described["classes"]) + ("buckets" in described)
    heights = [4] * -(-charts // 3) + [5] * bool(pictures) or [1]
    with matplotlib.rc_context({"text.parse_math": False}):  # Class names are text.
        figure = Figure(figsize=(12, sum(heights)), layout="constrained")
        figure.suptitle(f"{name}: {split.rows:,} rows")
        bands = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
        panels = (
            axes
            for n in range(0, charts, 3)
            for axes in bands[n // 3].subplots(1, min(3, charts - n), squeeze=False)[0]
        )
        for (feature, counts), axes in zip(described["classes"].items(), panels, strict=False):
            largest = sorted(counts, key=counts.get, reverse=True)[:_CLASSES_SHOWN][::-1]
            bars = axes.barh(range(len(largest)), [counts[key] for key in largest])
            axes.bar_label(bars, fmt="{:,.0f}", padding=2, fontsize=8)
            axes.set_yticks(range(len(largest)), [key[:24] for key in largest], fontsize=8)
            axes.set(title=feature, xlabel="rows", xmargin=0.15)
        if "buckets" in described:
            axes = next(panels)
            axes.hist(split.lengths, min(64, split.lengths[-1]), weights=split.length_counts)
            for width in described["buckets"]:
                axes.axvline(width, color="tab:red", linewidth=0.8)
            title = f"buckets leave {described['padding_share']:.1%} padding"
            axes.set(title=title, xlabel="tokens", ylabel="rows")
        if pictures:
            _draw_samples(bands[-1], folder, name, manifest, pictures[0])
        picture = io.BytesIO()
        figure.savefig(picture, format="png", dpi=100)
    return picture.getvalue()


def _draw_samples(band: Any, folder: str, split: str, manifest: Manifest, feature: str) -> None:
    """Through the loader, so that they are what a model would see."""
    from tfpipe.loader.loading import load

    present: list[Any] = [manifest.spec.features[n] for n in manifest.splits[split].features]
    labels = [each for each in present if each.kind == "label"][:1]
    rows = load(folder, split, features=[feature, *(label.name for label in labels)])
    grid = band.subplots(*_GRID).ravel()
    for axes in grid:
        axes.set_axis_off()
    for axes, row in zip(grid, rows.as_numpy_iterator(), strict=False):
        pixels = row[feature]
        axes.imshow(pixels if pixels.shape[-1] == 3 else pixels[..., 0], "gray", vmin=0, vmax=255)
        axes.set_title("".join(label.names[row[label.name]][:24] for label in labels), fontsize=9)
