"""Images and DICOM: conversion, balanced loading and training, beside their peers."""

import os
import random

from harness import DATA, RESNET, WORK, against, fresh, heading, peer, row, shard, train, write_spec

WINDOWS = [
    {"level": -600, "width": 1500},
    {"level": 100, "width": 700},
    {"level": 40, "width": 400},
]


def tree(name, originals, count):
    """`count` links to the originals, 5% of them in the folder `1` and the others in `0`."""
    folder, rng = fresh(name), random.Random(0)
    for number in range(count):
        original = originals[number % len(originals)]
        path = folder / str(int(rng.random() < 0.05)) / f"{number}{original.suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        os.symlink(original, path)
    return folder


def spec_for(folder, **feature):
    features = {
        "image": {"kind": "image", "column": "path", **feature},
        "label": {"kind": "label", "column": "folder"},
    }
    return write_spec({"train": {"folder": folder}}, features)


def large_photo():
    from PIL import Image

    Image.effect_noise((6000, 4000), 30).convert("RGB").save(WORK / "large.jpg")
    return WORK / "large.jpg"


def run():
    photos, slices = (
        sorted(DATA.glob("clothing/*/*/*.jpg")),
        sorted(DATA.glob("dicom_ct_series/*.dcm")),
    )
    heading("conversion", "tfpipe, s", "largest process, MB", "peer, s", "peer / tfpipe")
    for name, originals, count, feature, peers in [
        ("DICOM slices", slices, 1000, {"kind": "dicom", "windows": WINDOWS}, ["pydicom"]),
        ("24-megapixel JPEGs", [large_photo()], 40, {}, []),
        ("JPEGs", photos, 50_000, {}, []),
        ("JPEGs", photos, 5000, {}, ["tfds", "litdata"]),
    ]:
        folder = tree("tree", originals, count)
        ours = shard(spec_for(folder, **feature))
        times = {each: peer("pictures", each, folder, fresh("peer")).seconds for each in peers}
        shown = "; ".join(f"{each} {seconds:.1f}" for each, seconds in times.items())
        row(
            f"{count:,} {name}",
            ours.seconds,
            ours.megabytes,
            shown,
            against(times[peers[0]] / ours.seconds, 2) if peers else "",
        )

    heading("rows/s at 224 x 224, 5% positive, balanced", "tfpipe", "peer", "ratio")
    ours, stock, decoding = (
        peer("pictures", each, WORK / "shards", "").result
        for each in ("tfpipe", "stock", "decoding")
    )
    row("rejection_resample before decoding", ours, stock, against(ours / stock, 3))
    row("or else: decoding alone", ours, decoding, against(ours / decoding, 0.9))
    options = [f"--model={RESNET}", "--target=label", "--steps=12"]
    ours = train(WORK / "shards", *options)["train"]["rows_per_second"]
    theirs = peer("pictures", "pytorch", WORK / "tree", "").result
    row("training ResNet-18 in PyTorch, 12 steps", ours, theirs, ours / theirs)
