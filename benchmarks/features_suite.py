"""Every feature through the command and through Python, small and ten times larger, beside a peer.

The command's time is the whole process. Python's is the first call in a new process, with the
imports done. The model is tiny, so that tfpipe's own overheads show beside the matrix products.
"""

import json
import sys
import time

import numpy as np
import pandas as pd
from harness import DATA, TINY, WORK, command, corpus, fresh, heading, peer, row, timed, write_spec
from pictures_suite import WINDOWS, spec_for, tree

SMALL_ROWS = 15_000
TEXT = {"kind": "text", "tokenizer": TINY, "max_length": 96}
FEATURES = {"id": "string", "comment_text": TEXT, "toxic": "label"}
VERBS = ("demo", "shard", "adopt", "inspect", "verify", "train", "evaluate", "predict", "export")
KINDS = {
    "pair": {**TEXT, "columns": ["comment_text", "id"]},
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
    "balanced on 200 classes": {"batch_size": 64, "balance": "topic"},
    "token budget": {"batch_tokens": 4096},
    "one of 8 hosts": {"batch_size": 64, "host_count": 8},
    "four of 5 folds": {"batch_size": 64, "fold": 0},
    "single examples": {},
    "gzip": {"batch_size": 64},
}


def write_tables(rows):
    rng = np.random.default_rng(rows)
    table = pd.read_csv(corpus(rows, positive=0.1, seed=7), keep_default_na=False)
    table.to_csv(WORK / "table.csv", index=False)
    gzip = {"method": "gzip", "compresslevel": 1}
    table.to_csv(WORK / "table.csv.gz", index=False, compression=gzip)
    table.to_csv(WORK / "table.tsv", sep="\t", index=False)
    table.to_json(WORK / "table.jsonl", orient="records", lines=True)
    table.assign(
        ids=[rng.integers(1, 30_000, n) for n in rng.integers(1, 128, rows)],
        topic=rng.zipf(1.3, rows) % 200,
        tags=[f"{a},{b}" for a, b in rng.integers(0, 30, (rows, 2))],
        score=rng.random(rows),
        point=list(rng.random((rows, 32))),
    ).to_parquet(WORK / "table.parquet")
    table[: rows // 10].to_csv(WORK / "tenth.csv", index=False)


def call(verb, *arguments, **options):
    return timed(__file__, json.dumps([verb, arguments, options], default=str)).result


def both(verb, *inputs, output=None, **options):
    """Seconds as a command and as a call."""

    def outputs():
        return [fresh(output)] if output else []

    flags = [f"--{key.replace('_', '-')}={value}" for key, value in options.items()]
    whole = command(verb, *inputs, *flags, *(f"--output={path}" for path in outputs())).seconds
    return whole, call(verb, *inputs, *outputs(), **options)


def rival(job, *arguments):
    """Seconds as a whole process and without the imports."""
    done = peer("everyday", job, *arguments)
    return done.seconds, done.result


def converting(rows):
    for suffix in ("csv", "csv.gz", "tsv", "jsonl", "parquet"):
        table = WORK / f"table.{suffix}"
        ours = both("shard", write_spec({"train": table}, FEATURES), output="shards")
        yield f"shard {suffix}", ours, rival("tokenize", table, TINY, fresh("peer"))
    for name, feature in KINDS.items():
        ours = both("shard", write_spec({"train": table}, {"x": feature}), output="shards")
        if name == "pair":
            theirs = rival("tokenize", table, TINY, fresh("peer"), *feature["columns"])
        else:
            theirs = rival("write", table, feature["column"], fresh("peer"))
        yield f"shard {name}", ours, theirs
    for name, originals, count, feature, method in [
        ("image", DATA.glob("clothing/val*/*/*.jpg"), rows // 50, {}, "tfds"),
        (
            "dicom",
            DATA.glob("dicom_ct_series/*.dcm"),
            rows // 500,
            {"kind": "dicom", "windows": WINDOWS},
            "pydicom",
        ),
    ]:
        folder = tree("tree", sorted(originals), count)
        ours = both("shard", spec_for(folder, **feature), output="shards")
        yield f"shard {name}", ours, (peer("pictures", method, folder, fresh("peer")).seconds, None)


def reading(_):
    folds = {"count": 5, "stratify": "toxic", "group_by": "id"}
    spec = write_spec({"train": "table.parquet"}, FEATURES | {"topic": "label"}, folds=folds)
    yield "shard with folds, gzip", both("shard", spec, output="packed", compression="gzip"), None
    shards, packed = fresh("shards"), WORK / "packed"
    command("shard", spec, "-o", shards)
    yield "adopt plain", both("adopt", shards / "*.tfrecord", output="adopted"), None
    yield "adopt gzip", both("adopt", packed / "*.gz", output="adopted"), None
    yield "inspect", both("inspect", shards), None
    yield "verify", both("verify", shards), rival("verify", shards)
    for name, options in LOADS.items():
        folder = packed if name == "gzip" else shards
        theirs = rival("load", folder, json.dumps(options))[1]
        yield f"load {name}", (None, call("load", folder, **options)), (None, theirs)


def modelling(rows):
    table, shards, run = WORK / "tenth.csv", fresh("shards"), WORK / "run"
    command("shard", write_spec({"train": table}, FEATURES), "-o", shards)
    ours = both("train", shards, output="run", model=TINY, target="toxic", epochs=1)
    yield "train", ours, rival("train", table, TINY, model := fresh("peer"))
    yield "evaluate", both("evaluate", run, shards, split="train"), rival("evaluate", table, model)
    theirs = rival("predict", table, model, WORK / "theirs.csv")
    yield "predict shards", both("predict", run, shards, output="out.csv"), theirs
    yield "predict a table", both("predict", run, table, output="out.csv"), theirs
    for name in ("keras", "transformers", "saved-model") if rows == SMALL_ROWS else ():
        yield f"export {name}", both("export", run, output="exported", format=name), None


def run():
    heading("start-up, best of 3", "seconds (target: 0.3)")
    for words in [["--help"], *([verb, "--help"] for verb in VERBS)]:
        row(" ".join(words), min(command(*words).seconds for _ in range(3)))
    for rows in (SMALL_ROWS, 10 * SMALL_ROWS):
        write_tables(rows)
        heading(f"{rows:,} rows, seconds", "command", "peer", "ratio", "Python", "peer", "ratio")
        for part in (converting, reading, modelling):
            for name, ours, theirs in part(rows):
                pairs = zip(ours, theirs or (None, None), strict=True)
                row(name, *(cell or "" for a, b in pairs for cell in (a, b, a and b and b / a)))


def measure_call(verb, arguments, options):
    import tfpipe  # pandas is imported above, as in a notebook and as by every peer.

    function = getattr(tfpipe, verb)
    started = time.perf_counter()
    result = function(*arguments, **options)
    for _ in result if verb == "load" else ():
        pass
    return time.perf_counter() - started


if __name__ == "__main__":
    print(measure_call(*json.loads(sys.argv[1])))
