"""Data, models and readers that several test files use."""

import csv
import dataclasses
import json
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import yaml

import tfpipe
from tfpipe.plumbing.accelerators import Accelerator

ROOT = Path(__file__).parent.parent
FIXTURES = ROOT / "tests" / "fixtures"
COMMAND = [sys.executable, "-m", "tfpipe"]
CALM = ["good", "fine", "nice", "kind", "the", "a", "day", "cat", "song"]
RUDE = ["bad", "awful"]
CHARACTERS = {"kind": "text", "tokenizer": "characters"}


# As deberta-v3-base has them, but for the sizes.
DEBERTA = {
    "relative_attention": True,
    "share_att_key": True,
    "pos_att_type": "p2c|c2p",
    "norm_rel_ebd": "layer_norm",
    "position_biased_input": False,
    "position_buckets": 8,
}
NEWER_FAMILIES = {
    "deberta-v2": DEBERTA | {"conv_kernel_size": 3, "conv_act": "gelu"},
    "modernbert": {"local_attention": 4, "pad_token_id": 0, "classifier_pooling": "mean"},
    "mpnet": {},
    "electra": {"embedding_size": 8},
}


def write_tiny_model(folder, model_type="bert"):
    from tfpipe.models.text import checkpoint
    from tfpipe.models.text.encoder import TextClassifier
    from tfpipe.models.text.families import FAMILIES

    folder.mkdir(exist_ok=True)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *CALM, *RUDE, "unused", "##s"]
    config = {
        "model_type": model_type,
        "vocab_size": len(words),
        "hidden_size": 16,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "intermediate_size": 32,
        "max_position_embeddings": 64,
        **NEWER_FAMILIES.get(model_type, {}),
    }
    family = FAMILIES[model_type]
    model = TextClassifier(dataclasses.asdict(checkpoint.architecture_of(config, 2)))
    rng = np.random.default_rng(0)
    for weight in model.weights:
        weight.assign(rng.normal("scale" in weight.name, 0.15, weight.shape).astype("float32"))
    checkpoint.write_checkpoint(str(folder), config, checkpoint.extract(model, family))
    if model_type == "bert":
        (folder / "vocab.txt").write_text("\n".join(words) + "\n")
    return str(folder)


def tiny_run(reviews, folder, model_type, **options):
    """A few large steps, so that no weight is left as it was."""
    model = write_tiny_model(folder / "model", model_type)
    options = {"target": "lang", "steps": 2, "learning_rate": 0.01, "eval_split": "none", **options}
    tfpipe.train(reviews / "shards", folder / "run", model=model, precision="float32", **options)
    return folder / "run"


def review_table(rows, seed):
    """A fifth of the rows are toxic, and hold rude words."""
    rng = random.Random(seed)
    table = []
    for number in range(rows):
        toxic = rng.random() < 0.2
        words = rng.choices(CALM, k=rng.choice([2, 4, 9, 20]))
        if toxic:
            words[::2] = rng.choices(RUDE, k=len(words[::2]))
        table.append(
            {
                "id": f"{number:03d}",
                "text": " ".join(words),
                "toxic": int(toxic),
                "score": round(0.6 * toxic + 0.4 * rng.random(), 2),
                "lang": rng.choices(["en", "it", "tr"], [5, 2, 1])[0],
                "tags": ",".join(sorted({"cat", "bad", "song"} & set(words))),
            }
        )
    return pd.DataFrame(table)


def write_reviews(folder, tokenizer):
    review_table(203, 0).to_csv(folder / "train.csv", index=False)
    review_table(77, 1).to_csv(folder / "validation.csv", index=False)
    test = review_table(41, 2).rename(columns={"text": "content"})
    test[["id", "content"]].to_csv(folder / "test.csv", index=False)
    spec = {
        "splits": {
            "train": "train.csv",
            "validation": "validation.csv",
            "test": {"files": "test.csv", "rename": {"content": "text"}},
        },
        "folds": {"count": 2, "stratify": "toxic"},
        "features": {
            "id": {"kind": "string"},
            "text": {"kind": "text", "tokenizer": tokenizer, "max_length": 20},
            "toxic": {"kind": "label"},
            "score": {"kind": "label", "threshold": 0.5},
            "lang": {"kind": "label"},
            "tags": {"kind": "multilabel"},
        },
    }
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec, sort_keys=False))
    tfpipe.shard(folder / "spec.yaml", folder / "shards")
    return folder


def rich_table(rows, seed):
    """`price` is in millions and follows the text; `rich` follows `amount` and `lang`."""
    rng, table = np.random.default_rng(seed), review_table(rows, seed)
    table = table.assign(
        amount=rng.random(rows) * 2, price=5e6 + 2e5 * table.toxic + 1e4 * rng.normal(size=rows)
    )
    table["rich"] = ((table.amount > 1) & (table.lang != "tr")).astype(int)
    table["tone"] = table.toxic.map({0: "calm", 1: "rude"}).where(rng.random(rows) < 0.6)
    table["a"], table["b"] = table.score.where(rng.random(rows) < 0.7), 1 - table.score
    return table


def write_rich(folder, tokenizer):
    for split, rows, seed in (("train", 203, 0), ("validation", 77, 1)):
        rich_table(rows, seed).assign(w=np.arange(rows) % 3).to_csv(
            folder / f"{split}.csv", index=False
        )
    rich_table(41, 2)[["id", "text"]].to_csv(folder / "test.csv", index=False)
    features = {
        "id": "string",
        "text": {"kind": "text", "tokenizer": tokenizer, "max_length": 20},
        **dict.fromkeys(("rich", "lang"), "label"),
        **dict.fromkeys(("amount", "w"), "number"),
        "price": {"kind": "number", "bins": 10},
        "tone": {"kind": "label", "missing": True},
        "marks": {"kind": "multilabel", "columns": ["a", "b"], "threshold": 0.5, "missing": True},
    }
    splits = {split: f"{split}.csv" for split in ("train", "validation", "test")}
    folds = {"count": 2, "split_copies": True}
    convert(folder, None, features, spec={"splits": splits, "folds": folds})
    return folder


def convert(folder, source, features, *, spec=None, **options):
    """Shards one source into `folder / "shards"`."""
    description = {"splits": {"train": source}, "features": features, **(spec or {})}
    return tfpipe.shard(description, folder / "shards", data_dir=folder, **options)


def stored_rows(shards, split="train"):
    """Each row's values in source order, as TensorFlow's own reader gives them."""
    import tensorflow as tf

    rows = []
    for path in sorted(Path(shards).glob(f"{split}-*.tfrecord*")):
        records = tf.data.TFRecordDataset(str(path), "GZIP" * (path.suffix == ".gz"))
        for record in records.as_numpy_iterator():
            entries = tf.train.Example.FromString(record).features.feature
            rows.append(
                {k: list(getattr(v, v.WhichOneof("kind")).value) for k, v in entries.items()}
            )
    return sorted(rows, key=lambda row: row["row_id"])


def loaded_rows(shards, split="train", **options):
    rows = tfpipe.load(shards, split, **options).as_numpy_iterator()
    return sorted(rows, key=lambda row: row["row_id"])


def row_ids(dataset):
    return [batch["row_id"].tolist() for batch in dataset.as_numpy_iterator()]


def contents(folder):
    """Every file's bytes, hidden ones aside."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    named = ((path.relative_to(folder).as_posix(), path) for path in files)
    return {name: path.read_bytes() for name, path in named if not name.startswith(".")}


def weights_of(run):
    import safetensors.numpy

    weights = safetensors.numpy.load_file(Path(run, "model", "model.safetensors"))
    # A key's bias has no true gradient, so Adam turns its rounding noise into whole steps.
    return np.concatenate(
        [v.ravel() for k, v in sorted(weights.items()) if not re.search(r"(key|attn\.k)\.bias", k)]
    )


def hardware(device="CPU", strategy="single", precision="float32"):
    """TensorFlow's back end as it would be on that device, but on this machine's CPU."""
    from tfpipe.backends.tensorflow import strategies
    from tfpipe.backends.tensorflow.hardware import Hardware

    found = Accelerator(device, device, True, 16 * 10**9 * (device != "CPU"))
    return Hardware.of(strategy, strategies.make(strategy), precision, found)


def run_python(program, *arguments, **options):
    command = [sys.executable, "-c", program, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


def wait_until(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None
        assert time.monotonic() < deadline
        time.sleep(0.002)


def children(process):
    listed = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text()
    return list(map(int, listed.split()))


def saved_update(run):
    latest = run / "checkpoints" / "latest.json"
    return json.loads(latest.read_text())["progress"]["updates"] if latest.exists() else 0


def shared_comments(data):
    texts = []
    for path in sorted(data.glob("jigsaw*/*.csv")):
        with open(path, newline="", encoding="utf-8") as file:
            texts += [row["comment_text"] for row in csv.DictReader(file) if "comment_text" in row]
    for path in sorted(data.glob("goemotions/*.tsv")):
        with open(path, newline="", encoding="utf-8") as file:
            texts += [row[0] for row in csv.reader(file, delimiter="\t")]
    return texts


def odd_texts(count, seed):
    """Random strings of what tokenizers treat specially."""
    rng = random.Random(seed)
    kinds = [
        [
            " ",
            " ",
            " ",
            "  ",
            "\n",
            "\t",
            "\r\n",
            "\x0b",
            "\x85",
            "\xa0",
            "\u2003",
            "\u2028",
            "\u3000",
        ],
        [
            "hello",
            "World",
            "it's",
            "'ll",
            "##ing",
            "3.14",
            "!!!",
            "....",
            "a",
            "İ",
            "ΟΣ",
            "x" * 101,
        ],
        ["[SEP]", "[MASK]", "[CLS]", "<s>", "</s>", "<mask>", "<pad>", "<unk>", "＜s＞", "▁", "Ġ"],
        ["😀", "👩🏽‍💻", "🇮🇹", "❤️", "中文", "한국어", "ｶﾞ", "ﬁ", "½", "ª", "नमस्ते", "مرحبا"],
        ["\u0301", "\u0323", "\u0308", "\u200d", "\ufe0f", "\u0600", "\u0d4e", "´", "¨", "e"],
        ["\x00", "\x01", "\x1f", "\x7f", "\xad", "\u200b", "\ufeff", "\ufffd", "\ue000"],
    ]

    def piece():
        if rng.random() < 0.1:
            return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(rng.choices(kinds, [4, 3, 1, 1, 1, 1])[0])

    return ["".join(piece() for _ in range(rng.randrange(14))) for _ in range(count)]


def photo(seed, height=40, width=56):
    """Smooth, so that JPEG keeps it well."""
    from PIL import Image

    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def write_dicom(path, pixels, **tags):
    from pydicom import Dataset, FileMetaDataset, uid

    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.SOPClassUID, dataset.PatientName = uid.CTImageStorage, "Secret^Patient"
    dataset.set_pixel_data(pixels, tags.pop("PhotometricInterpretation", "MONOCHROME2"), 16)
    dataset.update(tags)
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
