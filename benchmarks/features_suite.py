"""Every feature through the command and through Python, small and ten times larger.

The command's time is the whole process; Python's is the call, with the imports done. The models are
tiny, so that tfpipe's own overheads show. No other suite uses these inputs.
"""

import time

import numpy as np
import pandas as pd
from harness import WORK, command, corpus, fresh, heading, row, write_spec

import tfpipe
import tfpipe.trainer.training

TINY = "google/bert_uncased_L-2_H-128_A-2"
SIZES = (10_000, 100_000)
TEXT = {"kind": "text", "tokenizer": TINY, "max_length": 64}
VERBS = ("demo", "shard", "adopt", "inspect", "verify", "train", "evaluate", "predict", "export")
KINDS = {
    "text pair": {**TEXT, "columns": ["comment_text", "id"]},
    "tokens": {"kind": "tokens", "column": "ids"},
    "label": {"kind": "label", "column": "topic"},
    "multilabel": {"kind": "multilabel", "column": "tags"},
    "number": {"kind": "number", "column": "score"},
    "array": {"kind": "array", "column": "point", "shape": [32]},
    "string": {"kind": "string", "column": "comment_text"},
}
LOADS = {
    "batches": {"batch_size": 64},
    "balanced": {"batch_size": 64, "balance": "toxic"},
    "1,000 classes": {"batch_size": 64, "balance": "topic"},
    "token budget": {"batch_tokens": 4096},
    "one of 8 hosts": {"batch_size": 64, "host_count": 8},
    "a fold": {"batch_size": 64, "fold": 0},
    "single examples": {},
}


def write_tables(rows):
    rng = np.random.default_rng(rows)
    table = pd.read_csv(corpus(rows, positive=0.1, seed=7), keep_default_na=False)
    table.to_csv(WORK / "table.csv", index=False)
    table.to_csv(
        WORK / "table.csv.gz", index=False, compression={"method": "gzip", "compresslevel": 1}
    )
    table.to_csv(WORK / "table.tsv", sep="\t", index=False)
    table.to_json(WORK / "table.jsonl", orient="records", lines=True)
    table.assign(
        ids=[rng.integers(1, 30_000, n) for n in rng.integers(1, 128, rows)],
        topic=rng.zipf(1.3, rows) % 1000,
        tags=[f"{a},{b}" for a, b in rng.integers(0, 30, (rows, 2))],
        score=rng.random(rows),
        point=list(rng.random((rows, 32))),
    ).to_parquet(WORK / "table.parquet")
    table[: rows // 10].to_csv(WORK / "tenth.csv", index=False)


def both(verb, *inputs, output=None, **options):
    """Seconds as a command and as a call."""
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    outputs = [fresh(output)] if output else []
    whole = command(verb, *inputs, *flags, *(f"--output={path}" for path in outputs)).seconds
    outputs = [fresh(output)] if output else []
    started = time.perf_counter()
    getattr(tfpipe, verb)(*inputs, *outputs, **options)
    return whole, time.perf_counter() - started


def measure(rows):
    write_tables(rows)
    features = {"id": "string", "comment_text": TEXT, "toxic": "label"}
    for suffix in ("csv", "csv.gz", "tsv", "jsonl", "parquet"):
        spec = write_spec({"train": f"table.{suffix}"}, features)
        yield f"shard {suffix}", both("shard", spec, output="shards")
    for name, feature in KINDS.items():
        spec = write_spec({"train": "table.parquet"}, {"x": feature})
        yield f"shard {name}", both("shard", spec, output="shards")
    spec = write_spec(
        {"train": "table.parquet"},
        features | {"topic": "label"},
        folds={"count": 5, "stratify": "toxic", "group_by": "id"},
    )
    yield "shard folds, gzip", both("shard", spec, output="packed", compression="gzip")
    tfpipe.shard(spec, shards := fresh("shards"))
    yield "adopt in place", both("adopt", shards / "*.tfrecord", output="adopted")
    yield "adopt gzip", both("adopt", WORK / "packed" / "*.gz", output="adopted")
    yield "inspect", both("inspect", shards)
    yield "verify", both("verify", shards)
    for name, options in (LOADS | {"gzip": LOADS["batches"]}).items():
        started = time.perf_counter()
        for _ in tfpipe.load(WORK / "packed" if name == "gzip" else shards, **options):
            pass
        yield f"load {name}", ("", time.perf_counter() - started)

    tfpipe.shard(write_spec({"train": "tenth.csv"}, features), shards := fresh("shards"))
    yield (
        "train (a tenth of the rows)",
        both("train", shards, output="run", model=TINY, target="toxic", epochs=1),
    )
    yield "evaluate (a tenth)", both("evaluate", WORK / "run", shards, split="train")
    yield (
        "predict a table (a tenth)",
        both("predict", WORK / "run", WORK / "tenth.csv", output="out.csv"),
    )


def run():
    heading("start-up", "seconds")
    row("`tfpipe --help` (target: 0.3)", min(command("--help").seconds for _ in range(3)))
    row("the slowest verb's `--help`", max(command(verb, "--help").seconds for verb in VERBS))
    small, large = (dict(measure(rows)) for rows in SIZES)
    heading(
        "seconds", *(f"{rows:,} rows, {way}" for rows in SIZES for way in ("command", "Python"))
    )
    for name in small:
        row(name, *small[name], *large[name])
    for name in ("keras", "transformers", "saved-model"):
        row(f"export {name}", *both("export", WORK / "run", output="exported", format=name), "", "")
