"""Usage: convert_text.py datasets|script|tfds TABLE TOKENIZER OUTPUT"""

import os
import sys

import pandas as pd
from transformers import AutoTokenizer

method, table, name, output = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(name)


def tokenize(texts):
    return tokenizer(
        texts,
        truncation=True,
        max_length=256,
        return_attention_mask=False,
        return_token_type_ids=False,
    )


def rows():
    for chunk in pd.read_csv(table, chunksize=10_000, keep_default_na=False):
        yield from zip(
            chunk.id, tokenize(chunk.comment_text.tolist())["input_ids"], chunk.toxic, strict=True
        )


def with_datasets():
    import datasets

    loaded = datasets.Dataset.from_csv(table, cache_dir=output, keep_default_na=False)
    loaded.map(
        tokenize,
        batched=True,
        num_proc=2,
        input_columns="comment_text",
        remove_columns="comment_text",
    )


def with_script():
    import tensorflow as tf

    with tf.io.TFRecordWriter(f"{output}/train.tfrecord") as writer:
        for key, ids, toxic in rows():
            example = tf.train.Example()
            example.features.feature["id"].bytes_list.value.append(key.encode())
            example.features.feature["ids"].int64_list.value.extend(ids)
            example.features.feature["toxic"].int64_list.value.append(toxic)
            writer.write(example.SerializeToString())


def with_tfds():
    import numpy as np
    from tfds_builder import build, tfds

    features = {
        "id": tfds.features.Text(),
        "ids": tfds.features.Tensor(shape=(None,), dtype=np.int32),
        "toxic": tfds.features.ClassLabel(num_classes=2),
    }
    build(features, ({"id": key, "ids": ids, "toxic": toxic} for key, ids, toxic in rows()), output)


if __name__ == "__main__":
    os.makedirs(output)
    {"datasets": with_datasets, "script": with_script, "tfds": with_tfds}[method]()
