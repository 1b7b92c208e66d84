"""Usage: everyday.py JOB ARGUMENT...

How people do each of tfpipe's jobs without it. A job imports what it needs and returns its work,
whose seconds are printed.
"""

import glob
import json
import os
import sys
import time

MAX_LENGTH = 96
WIDTHS = [16, 24, 32, 40, 56, 72, 96]


def tokenize(table, name, output, *columns):
    from datasets import Dataset
    from transformers import AutoTokenizer

    def work():
        tokenizer = AutoTokenizer.from_pretrained(name)
        if table.endswith("parquet"):
            rows = Dataset.from_parquet(table, cache_dir=output)
        elif table.endswith("jsonl"):
            rows = Dataset.from_json(table, cache_dir=output)
        else:
            separator = "\t" if table.endswith("tsv") else ","
            rows = Dataset.from_csv(table, cache_dir=output, sep=separator, keep_default_na=False)
        rows.map(
            lambda *texts: tokenizer(
                *texts, truncation=True, max_length=MAX_LENGTH, return_attention_mask=False
            ),
            batched=True,
            num_proc=2,
            input_columns=list(columns) or "comment_text",
            remove_columns=rows.column_names,
        )

    return work


def write(table, column, output):
    import pyarrow.parquet
    import tensorflow as tf

    def work():
        os.makedirs(output)
        cells = pyarrow.parquet.read_table(table, columns=[column])[column].to_pylist()
        with tf.io.TFRecordWriter(f"{output}/train.tfrecord") as writer:
            for cell in cells:
                example = tf.train.Example()
                feature = example.features.feature[column]
                values = cell if isinstance(cell, list) else [cell]
                if column == "tags":
                    feature.int64_list.value.extend(map(int, cell.split(",")))
                elif isinstance(cell, str):
                    feature.bytes_list.value.append(cell.encode())
                elif isinstance(values[0], float):
                    feature.float_list.value.extend(values)
                else:
                    feature.int64_list.value.extend(values)
                writer.write(example.SerializeToString())

    return work


def records_of(shards):
    import tensorflow as tf

    files = sorted(glob.glob(f"{shards}/*.tfrecord*"))
    return tf.data.TFRecordDataset(files, "GZIP" * files[0].endswith(".gz"))


def verify(shards):
    import tensorflow as tf

    def work():
        for batch in records_of(shards).batch(4096):
            tf.io.parse_example(batch, {"row_id": tf.io.FixedLenFeature([], tf.int64)})

    return work


def load(shards, options):
    """An epoch from the stock operators."""
    import tensorflow as tf

    options = json.loads(options)
    with open(f"{shards}/manifest.json") as file:
        split = json.load(file)["splits"]["train"]
    fields = {name: tf.io.FixedLenFeature([], tf.int64) for name in ("toxic", "topic", "row_id")}
    fields["comment_text"] = tf.io.RaggedFeature(tf.int64)

    def like_tfpipe(row):
        """Python pays for each tensor of a single example, so both sides give the same ones."""
        text = {"input_ids": (ids := row["comment_text"]), "attention_mask": tf.ones_like(ids)}
        return row | {"comment_text": text, "sample_weight": 1.0}

    def work():
        records = records_of(shards).shard(options.get("host_count", 1), 0).shuffle(10_000)
        rows = records.map(lambda each: tf.io.parse_single_example(each, fields), tf.data.AUTOTUNE)
        if "fold" in options:
            rows = rows.filter(lambda row: row["row_id"] % 5 != 0)
        wanted = split["rows"]
        if label := options.get("balance"):
            natural = [count / split["rows"] for count in split["class_counts"][label]]
            even = [1 / len(natural)] * len(natural)
            wanted //= 50  # A whole epoch would take many minutes.
            rows = rows.repeat().rejection_resample(lambda row: row[label], even, natural)
            rows = rows.map(lambda _, row: row).take(wanted)
        if options:
            sizes = [options.get("batch_tokens", 64 * width) // width for width in WIDTHS]
            rows = rows.bucket_by_sequence_length(
                lambda row: tf.size(row["comment_text"]),
                [width + 1 for width in WIDTHS],
                [*sizes, 1],
                pad_to_bucket_boundary=True,
            )
        else:
            rows = rows.map(like_tfpipe)
        batches = iter(rows.prefetch(tf.data.AUTOTUNE))
        started = time.perf_counter()
        for _ in batches:
            pass
        return (time.perf_counter() - started) * (split["rows"] / wanted - 1)

    return work


def with_trainer(table, name, finish):
    import pandas as pd
    from datasets import Dataset
    from transformers import (
        AutoModelForSequenceClassification,
        AutoTokenizer,
        Trainer,
        TrainingArguments,
    )

    def work():
        tokenizer = AutoTokenizer.from_pretrained(name)
        frame = pd.read_csv(table, keep_default_na=False)
        tokens = tokenizer(frame.comment_text.tolist(), truncation=True, max_length=MAX_LENGTH)
        lengths = list(map(len, tokens["input_ids"]))
        columns = {**tokens, "labels": frame.toxic, "id": frame.id, "length": lengths}
        settings = TrainingArguments(
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=32,
            per_device_eval_batch_size=32,
            optim="adamw_torch_fused",
            train_sampling_strategy="group_by_length",
            save_strategy="no",
            disable_tqdm=True,
            output_dir=os.path.dirname(table),
        )
        rows = Dataset.from_dict(columns).sort("length")
        model = AutoModelForSequenceClassification.from_pretrained(name)
        trainer = Trainer(model, settings, train_dataset=rows, processing_class=tokenizer)
        # Its sampler would group the sorted rows again, less well.
        trainer._get_eval_sampler = lambda _: None
        finish(trainer, rows)

    return work


def train(table, name, output):
    return with_trainer(table, name, lambda t, _: (t.train(), t.save_model(output)))


def evaluate(table, model):
    return with_trainer(table, model, lambda trainer, rows: trainer.evaluate(rows))


def predict(table, model, output):
    def finish(trainer, rows):
        logits = trainer.predict(rows).predictions
        rows.select_columns("id").to_pandas().assign(toxic=logits[:, 1]).to_csv(output)

    return with_trainer(table, model, finish)


if __name__ == "__main__":
    jobs = (tokenize, write, verify, load, train, evaluate, predict)
    work = {job.__name__: job for job in jobs}[sys.argv[1]](*sys.argv[2:])
    started = time.perf_counter()
    extrapolated = work() or 0
    print(f"\n{time.perf_counter() - started + extrapolated}")
