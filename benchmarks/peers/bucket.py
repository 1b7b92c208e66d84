"""Usage: bucket.py METHOD SHARDS [OPTIONS]. Loads for a while, and prints what that cost.

METHOD is tfpipe, with `tfpipe.load`'s OPTIONS in JSON, or stock, or rejection. The stock ones keep
TensorFlow's own settings for Cloud Storage. Bytes are counted only beside the stand-in.
"""

import json
import os
import sys
import time
import urllib.request

method, shards, options = sys.argv[1], sys.argv[2], json.loads([*sys.argv[3:], "{}"][0])
if method == "tfpipe":
    import tfpipe

    load = tfpipe.load

import tensorflow as tf  # noqa: E402

SECONDS = options.pop("seconds", 20)
options.setdefault("batch_size", 64)


def stock_records(seed=None):
    files = tf.data.Dataset.list_files(f"{shards}/train-*.tfrecord", seed=seed)
    return files.interleave(tf.data.TFRecordDataset, 8, 1, 8, deterministic=False).shuffle(2000)


def with_stock():
    """The same decoding as tfpipe's. Only the rejecting one parses before it must."""

    def decode(row):
        pixels = tf.io.decode_jpeg(row["image"], 3, dct_method="INTEGER_ACCURATE")
        resized = tf.image.resize(pixels, (224, 224), antialias=True)
        return {"image": tf.cast(resized + 0.5, tf.uint8), "label": row["label"]}

    def parse(record):
        kinds = {"image": tf.string, "label": tf.int64}
        fields = {name: tf.io.FixedLenFeature([], kind) for name, kind in kinds.items()}
        return tf.io.parse_single_example(record, fields)

    records = stock_records().repeat()
    if method == "rejection":
        kept = records.map(parse).rejection_resample(lambda r: r["label"], [0.5] * 2, [0.95, 0.05])
        rows = kept.map(lambda _, row: decode(row), tf.data.AUTOTUNE)
    else:
        rows = records.map(lambda record: decode(parse(record)), tf.data.AUTOTUNE)
    return rows.batch(options["batch_size"]).prefetch(tf.data.AUTOTUNE)


def served():
    if "FAKE_GCS" not in os.environ:
        return {}
    with urllib.request.urlopen(f"{os.environ['FAKE_GCS']}/_stats") as answer:
        return json.load(answer)


def peak_megabytes():
    with open("/proc/self/status") as file:
        return int(file.read().split("VmHWM:")[1].split()[0]) / 1000


served()
before, started = peak_megabytes(), time.perf_counter()
batches = iter(load(shards, **{"epochs": None} | options) if method == "tfpipe" else with_stock())
size = len(next(iter(next(batches).values())))
result, rows, started = {"first_batch": time.perf_counter() - started}, 0, time.perf_counter()
for _ in batches:
    rows += size
    if SECONDS and time.perf_counter() - started > SECONDS:
        break
result |= {"rows": rows + size, "rows_per_second": rows / (time.perf_counter() - started)}
print(json.dumps(result | {"megabytes": peak_megabytes() - before} | served()), flush=True)
os._exit(0)  # Reads that are still in flight need not end.
