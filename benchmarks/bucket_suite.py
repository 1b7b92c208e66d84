"""Loading from and converting in a stand-in for Cloud Storage, and balancing 5 million rows."""

import json
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.csv
from harness import (
    BERT,
    DATA,
    HERE,
    WORK,
    against,
    command,
    corpus,
    fresh,
    heading,
    peer,
    row,
    text_spec,
    timed,
    write_spec,
)
from pictures_suite import spec_for, tree

PICTURES, ROWS = 52_000, 5_000_000
TPU_PYTHON = HERE.parent / ".venv-tpu" / "bin" / "python"


def photos():
    """The clothing photos, saved again at about 80 KB each."""
    from PIL import Image

    folder = WORK / "photos"
    if not folder.exists():
        (filling := fresh("photos.part")).mkdir()
        for number, path in enumerate(sorted(DATA.glob("clothing/*/*/*.jpg"))):
            Image.open(path).save(filling / f"{number}.jpg", quality=98, subsampling=0)
        filling.rename(folder)
    return sorted(folder.iterdir())


def made(name, write):
    """Shards that are kept between runs."""
    if not (WORK / name / "manifest.json").exists():
        command("shard", write(), "-o", fresh(name))
    return WORK / name


def picture_shards(count):
    return made(f"pictures-{count}", lambda: spec_for(tree("tree", photos(), count)))


def row_shards(has_text):
    """2% positive, 30 languages and 5 folds. The texts recur, but no loader here can tell."""

    def write():
        rng = np.random.default_rng(0)
        table = {"y": rng.random(ROWS) < 0.02, "lang": rng.integers(0, 30, ROWS)}
        features = {"y": "label", "lang": "label"}
        if has_text:
            options = pyarrow.csv.ParseOptions(newlines_in_values=True)
            texts = pyarrow.csv.read_csv(corpus(200_000), parse_options=options)["comment_text"]
            table["x"] = texts.cast(pa.large_string()).take(np.arange(ROWS) % len(texts))
            features["x"] = {"kind": "text", "tokenizer": BERT, "max_length": 256}
        else:
            table |= {"a": np.zeros(ROWS, np.int8), "b": np.zeros(ROWS, np.int8)}
            features["x"] = {"kind": "array", "columns": ["a", "b"]}
        pyarrow.csv.write_csv(pa.table(table), WORK / "rows.csv")
        folds = {"count": 5, "stratify": "y", "split_copies": True}
        return write_spec({"train": WORK / "rows.csv"}, features, folds=folds)

    return made("texts" if has_text else "numbers", write)


def beside_stand_in(folder, script, *arguments, python=sys.executable):
    """With `folder` at gs://bucket/in."""
    stand_in = [HERE.parent / "scripts" / "fake_gcs.py", f"--put={folder}=gs://bucket/in", "--"]
    return timed(*stand_in, python, HERE / "peers" / f"{script}.py", *arguments).result


def from_bucket(shards, method="tfpipe", python=sys.executable, **options):
    arguments = method, "gs://bucket/in", json.dumps(options)
    return beside_stand_in(shards, "bucket", *arguments, python=python)


def from_disk(shards, **options):
    return peer("bucket", "tfpipe", shards, json.dumps(options)).result


def pictures():
    shards = picture_shards(PICTURES)
    size = json.loads((shards / "manifest.json").read_text())["splits"]["train"]["record_bytes"]
    heading(
        f"{size / 1e9:.1f} GB of JPEGs from the bucket",
        "rows/s",
        "over stock",
        "bytes fetched over used (targets: 1.3; 1.5)",
        "first batch, s (target: 10)",
        "memory added, MB (target: 1,500)",
    )

    def show(name, found, stock=None):
        ratio = against(found["rows_per_second"] / stock["rows_per_second"], 1) if stock else ""
        fetched = found["bytes_out"] / (found["rows"] * size / PICTURES)
        row(
            name, found["rows_per_second"], ratio, fetched, found["first_batch"], found["megabytes"]
        )
        return found

    stock = show("stock, decoding only", from_bucket(shards, "stock", seconds=60))
    rejection = show("stock rejection_resample", from_bucket(shards, "rejection", seconds=30))
    epoch = {"seconds": 0, "epochs": 1}
    show("tfpipe", from_bucket(shards, **epoch), stock)
    epoch["balance"] = "label"
    balanced = show("balanced", from_bucket(shards, **epoch), stock)
    show("balanced, one of 8 hosts", from_bucket(shards, **epoch, host_index=3, host_count=8))
    show("one of 8 hosts", from_bucket(shards, seconds=0, epochs=1, host_index=3, host_count=8))
    if TPU_PYTHON.exists():
        show("balanced, the TPU wheel", from_bucket(shards, python=TPU_PYTHON, **epoch))
    ratio = balanced["rows_per_second"] / rejection["rows_per_second"]
    print("\nBalanced over rejection_resample:", against(ratio, 2))


def conversions():
    heading("from and to the bucket", "files/s (target: 100)", "requests a file (target: 1.5)")
    convert = "counted", "shard", WORK / "spec.yaml", "-o", "gs://bucket/out"
    for count in (2000, 20_000):
        folder = tree("tree", photos(), count)
        spec_for("gs://bucket/in")
        found = beside_stand_in(folder, *convert)
        row(f"{count:,} pictures", count / found["seconds"], found["requests"] / count)
    tables = fresh("tables")
    tables.mkdir()
    for name in ("train", "val"):
        shutil.copy(DATA / "jigsaw_2018_sample" / f"{name}_sample.csv", tables / f"{name}.csv")
    command("shard", text_spec(tables / "val.csv"), "-o", fresh("shards"))  # Builds the tokenizer.
    text_spec("gs://bucket/in/train.csv", validation="gs://bucket/in/val.csv")
    found = beside_stand_in(tables, *convert)
    print(f"\nTwo small CSV files: {found['requests']} requests (target: 100)")


def rows():
    short = {"seconds": 8, "batch_size": 512}
    cases = {
        "unbalanced": ({}, None),
        "balanced": ({"balance": "y"}, 0.33),
        "languages and a fold": ({"balance": ["y", "lang"], "fold": 1}, 0.2),
    }
    heading("5 million rows on a disk", "rows/s", "over unbalanced", "first batch, s (target: 0.5)")
    for has_text in (False, True):
        for name, (options, target) in cases.items():
            found = from_disk(row_shards(has_text), **short, **options)
            if not target:
                plain = found["rows_per_second"]
            ratio = against(found["rows_per_second"] / plain, target) if target else ""
            name = f"{'text' if has_text else 'numbers'}, {name}"
            row(name, found["rows_per_second"], ratio, found["first_batch"])

    heading("text", "rows/s from a disk", "from the bucket", "ratio")
    comments = made("comments", lambda: text_spec(corpus(1_000_000)))
    for name, shards, options in [
        ("1 million rows", comments, {}),
        ("balanced", comments, {"balance": "toxic"}),
        ("5 million rows in 300 cells, balanced", row_shards(True), {"balance": "y"}),
    ]:
        near, far = (
            read(shards, **short, **options)["rows_per_second"] for read in (from_disk, from_bucket)
        )
        row(name, near, far, against(far / near, 0.5))


def run():
    pictures()
    conversions()
    rows()
