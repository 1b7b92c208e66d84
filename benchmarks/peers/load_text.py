"""Usage: load_text.py METHOD balanced|natural SHARDS [START_STEP]

Every method reads the same records and yields padded batches of 64 to a Python loop.
"""

import glob
import json
import resource
import sys
import tempfile
import time

import numpy as np
import tensorflow as tf

import tfpipe

BATCH, SECONDS = 64, 6
WIDTHS = [24, 40, 56, 80, 112, 152, 200, 256]
FIELDS = {
    "comment_text": tf.io.RaggedFeature(tf.int64),
    "toxic": tf.io.FixedLenFeature([], tf.int64),
}

method, mode, shards, *start = sys.argv[1:]
is_balanced = mode == "balanced"
files = sorted(glob.glob(f"{shards}/train-*.tfrecord"))
scratch = tempfile.TemporaryDirectory()


def parsed(paths):
    records = tf.data.TFRecordDataset(paths).repeat().shuffle(10_000)
    return records.map(lambda each: tf.io.parse_single_example(each, FIELDS), tf.data.AUTOTUNE)


def bucketed(rows):
    boundaries = [width + 1 for width in WIDTHS]
    batches = rows.bucket_by_sequence_length(
        lambda row: tf.size(row["comment_text"]),
        boundaries,
        [BATCH] * 9,
        pad_to_bucket_boundary=True,
    )
    return batches.prefetch(tf.data.AUTOTUNE)


def everything():
    records = next(iter(tf.data.TFRecordDataset(files).batch(10**6)))
    columns = tf.io.parse_example(records, FIELDS)
    return records.numpy(), columns["comment_text"], columns["toxic"].numpy()


def pad(rows):
    ids = np.zeros((len(rows), max(len(row["ids"]) for row in rows)), np.int32)
    for number, row in enumerate(rows):
        ids[number, : len(row["ids"])] = row["ids"]
    return ids, np.array([row["toxic"] for row in rows])


def with_tfpipe():
    balance = "toxic" if is_balanced else None
    return tfpipe.load(
        shards, batch_size=BATCH, balance=balance, epochs=None, start_step=int(*start)
    )


def with_stock():
    rows = parsed(files)
    if is_balanced:
        labels = everything()[2]
        natural = (np.bincount(labels) / len(labels)).tolist()
        rows = rows.rejection_resample(lambda row: row["toxic"], [0.5, 0.5], natural).map(
            lambda _, row: row
        )
    return bucketed(rows)


def with_a_file_for_each_class():
    records, _, labels = everything()
    for label in range(2):
        with tf.io.TFRecordWriter(f"{scratch.name}/{label}") as writer:
            for record in records[labels == label]:
                writer.write(record)
    return bucketed(
        tf.data.Dataset.sample_from_datasets([parsed(f"{scratch.name}/{n}") for n in range(2)])
    )


def with_grain():
    """From rows that are already parsed and in memory, and without buckets: its best case."""
    import grain

    _, ids, labels = everything()
    rows = [{"ids": each, "toxic": y} for each, y in zip(ids.numpy(), labels, strict=True)]
    groups = (
        [[row for row in rows if row["toxic"] == n] for n in range(2)] if is_balanced else [rows]
    )
    mixed = grain.MapDataset.mix([grain.MapDataset.source(g).shuffle(0).repeat() for g in groups])
    return mixed.batch(BATCH, batch_fn=pad).to_iter_dataset(grain.ReadOptions(0, 0))


def with_datasets():
    """A memory-mapped Arrow table, PyTorch's weighted sampler and two workers; no buckets."""
    import datasets
    from torch.utils import data

    _, ids, labels = everything()
    datasets.Dataset.from_dict({"ids": ids.to_list(), "toxic": labels}).save_to_disk(scratch.name)
    weights = 1 / np.bincount(labels)[labels] ** is_balanced
    sampler = data.WeightedRandomSampler(weights, 2_000_000)
    return data.DataLoader(
        datasets.load_from_disk(scratch.name), BATCH, sampler=sampler, collate_fn=pad, num_workers=2
    )


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


def main():
    make = {
        "tfpipe": with_tfpipe,
        "stock": with_stock,
        "hand-tuned": with_a_file_for_each_class,
        "grain": with_grain,
        "datasets": with_datasets,
    }[method]
    before, started = peak_megabytes(), time.perf_counter()
    batches = iter(make())
    next(batches)
    result = {"first_batch": time.perf_counter() - started}
    count, started = 0, time.perf_counter()
    while time.perf_counter() - started < SECONDS:
        next(batches)
        count += BATCH
    result |= {
        "rows_per_second": count / (time.perf_counter() - started),
        "megabytes": peak_megabytes() - before,
    }
    if method == "tfpipe":
        ids = [next(batches)["row_id"].numpy() for _ in range(1000)]
        result["repeats"] = 1 - np.mean([len(set(each)) for each in ids]) / BATCH
    print(json.dumps(result))


if __name__ == "__main__":
    main()
