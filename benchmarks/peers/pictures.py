"""Usage: pictures.py METHOD INPUT OUTPUT. Loaders and trainers print their rows a second."""

import functools
import os
import random
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

BATCH = 32
method, source, output = sys.argv[1:]


def labelled():
    return [(path, int(path.parent.name)) for path in sorted(Path(source).glob("*/*"))]


def convert_with_tfds():
    from tfds_builder import build, tfds

    features = {"image": tfds.features.Image(), "label": tfds.features.ClassLabel(num_classes=2)}
    build(features, ({"image": path, "label": label} for path, label in labelled()), output)


def as_item(row):
    return {"image": Path(row[0]).read_bytes(), "label": row[1]}


def convert_with_litdata():
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    rows = [(str(path), label) for path, label in labelled()]
    litdata.optimize(
        as_item, rows, output_dir=output, chunk_bytes="128MB", num_workers=2, num_downloaders=0
    )


def convert_with_pydicom():
    """The usual loop: Hounsfield units, three windows, Pillow's fastest PNG, a file each."""
    import pydicom

    os.makedirs(output)
    for path, _ in labelled():
        dataset = pydicom.dcmread(path)
        units = pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset)
        windows = [(-600, 1500), (100, 700), (40, 400)]
        planes = [np.clip((units - level) / width + 0.5, 0, 1) * 255 for level, width in windows]
        picture = Image.fromarray(np.stack(planes, -1).astype(np.uint8))
        picture.save(f"{output}/{path.stem}.png", compress_level=1)


def rate(batches, seconds=8):
    batches = iter(batches)
    next(batches)
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < seconds:
        next(batches)
        count += BATCH
    return count / (time.perf_counter() - started)


def load_with_tfpipe():
    import tfpipe

    return rate(tfpipe.load(source, batch_size=BATCH, balance="label", epochs=None))


def load_with_stock(rejects):
    import tensorflow as tf

    def decode(row):
        pixels = tf.io.decode_jpeg(row["image"], 3, dct_method="INTEGER_ACCURATE")
        return tf.cast(tf.image.resize(pixels, (224, 224), antialias=True), tf.uint8), row["label"]

    fields = {
        "image": tf.io.FixedLenFeature([], tf.string),
        "label": tf.io.FixedLenFeature([], tf.int64),
    }
    records = tf.data.TFRecordDataset(list(map(str, Path(source).glob("*.tfrecord")))).repeat()
    rows = records.map(lambda record: tf.io.parse_single_example(record, fields))
    if rejects:
        rows = rows.rejection_resample(lambda row: row["label"], [0.5, 0.5], [0.95, 0.05]).map(
            lambda _, row: row
        )
    return rate(rows.map(decode, tf.data.AUTOTUNE).batch(BATCH).prefetch(2))


def train_with_pytorch():
    """ResNet-18's layers, with frozen batch norm and channels last, as tfpipe trains it."""
    import torch
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512])
    model = ResNetForImageClassification(config).eval().to(memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    rows, started = labelled(), time.perf_counter()
    for _ in range(12):
        paths, labels = zip(*random.sample(rows, BATCH), strict=True)
        pixels = np.stack([Image.open(p).convert("RGB").resize((224, 224)) for p in paths])
        model(torch.tensor(pixels).permute(0, 3, 1, 2) / 255, torch.tensor(labels)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return 12 * BATCH / (time.perf_counter() - started)


if __name__ == "__main__":
    methods = {
        "tfds": convert_with_tfds,
        "litdata": convert_with_litdata,
        "pydicom": convert_with_pydicom,
        "tfpipe": load_with_tfpipe,
        "stock": functools.partial(load_with_stock, rejects=True),
        "decoding": functools.partial(load_with_stock, rejects=False),
        "pytorch": train_with_pytorch,
    }
    print(methods[method]())
