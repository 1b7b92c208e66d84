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
VERBS = ["demo", "init", "shard", "adopt", "inspect", "verify"]
VERBS += ["train", "evaluate", "predict", "export"]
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
    table = table.assign(
        ids=[rng.integers(1, 30_000, n) for n in rng.integers(1, 128, rows)],
        topic=rng.zipf(1.3, rows) % 200,
        tags=[f"{a},{b}" for a, b in rng.integers(0, 30, (rows, 2))],
        score=rng.random(rows),
        point=list(rng.random((rows, 32))),
    )
    table.to_parquet(WORK / "table.parquet")
    tenth = table[: rows // 10]
    tenth[["id", "comment_text", "toxic", "score"]].to_csv(WORK / "tenth.csv", index=False)
    tenth[["id", "toxic"]][::-1].to_csv(WORK / "sample.csv", index=False)
    pd.DataFrame(list(tenth.point)).add_prefix("x").assign(toxic=tenth.toxic).to_csv(
        WORK / "numbers.csv", index=False
    )


def call(verb, *arguments, **options):
    return timed(__file__, json.dumps([verb, arguments, options], default=str)).result


def both(verb, *inputs, output=None, **options):
    """Seconds as a command and as a call."""

    def outputs():
        return [fresh(output)] if output else []

    flags = [
        f"--{key.replace('_', '-')}" + f"={value}" * (value is not True)
        for key, value in options.items()
    ]
    paths = [path for each in inputs for path in (each if isinstance(each, list) else [each])]
    whole = command(verb, *paths, *flags, *(f"--output={path}" for path in outputs())).seconds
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
    yield "init", both("init", WORK / "table.csv", target="toxic", model=TINY), None
    yield "inspect", both("inspect", shards), None
    yield "verify", both("verify", shards), rival("verify", shards)
    for name, options in LOADS.items():
        folder = packed if name == "gzip" else shards
        theirs = rival("load", folder, json.dumps(options))[1]
        yield f"load {name}", (None, call("load", folder, **options)), (None, theirs)


def training(_):
    table, shards, once = WORK / "tenth.csv", fresh("shards"), {"model": TINY, "epochs": 1}
    spec = write_spec({"train": table}, FEATURES | {"score": "number"}, folds={"count": 2})
    command("shard", spec, "-o", shards)
    theirs = rival("train", table, TINY, fresh("peer"))
    yield "train", both("train", shards, output="run", target="toxic", **once), theirs
    yield (
        "train two targets",
        both("train", shards, output="other", target="score,toxic", **once),
        theirs,
    )
    yield "train on a table", both("train", table, output="other", target="toxic", **once), None
    ours = both("train", WORK / "numbers.csv", output="other", target="toxic", epochs=1)
    yield "train on numbers", ours, None


def predicting(rows):
    table, shards, run, model = (WORK / name for name in ("tenth.csv", "shards", "run", "peer"))
    theirs = rival("evaluate", table, model)
    yield "evaluate", both("evaluate", run, shards, split="train"), theirs
    folds = [fresh("fold-0"), fresh("fold-1")]
    for number, folder in enumerate(folds):
        call("train", shards, folder, target="toxic", fold=number, steps=1, eval_split="none")
    yield "evaluate out of fold", both("evaluate", folds, shards, out_of_fold=True), theirs
    theirs = rival("predict", table, model, WORK / "theirs.csv")
    for name, data, output, options in [
        ("shards", shards, "out.csv", {}),
        ("a table", table, "out.csv", {}),
        ("a submission", table, "out.csv", {"like": WORK / "sample.csv"}),
        ("embeddings", table, "out.parquet", {"embeddings": True}),
    ]:
        yield f"predict {name}", both("predict", run, data, output=output, **options), theirs
    yield "Predictor", (None, call("Predictor", run, table)), theirs
    pictures = tree("tree", sorted(DATA.glob("clothing/val*/*/*.jpg")), rows // 500)
    once = {"steps": 1, "batch_size": 2, "eval_split": "none"}
    call("train", DATA / "clothing" / "validation", seeing := fresh("other"), **once)
    yield (
        "predict pictures, tta",
        both("predict", seeing, pictures, output="tta.csv", tta="flip"),
        None,
    )
    for name in ("keras", "transformers", "saved-model", "onnx") if rows == SMALL_ROWS else ():
        yield f"export {name}", both("export", run, output="exported", format=name), None


def run():
    heading("start-up, best of 3", "seconds (target: 0.3)")
    for words in [["--help"], *([verb, "--help"] for verb in VERBS)]:
        row(" ".join(words), min(command(*words).seconds for _ in range(3)))
    for rows in (SMALL_ROWS, 10 * SMALL_ROWS):
        write_tables(rows)
        heading(f"{rows:,} rows, seconds", "command", "peer", "ratio", "Python", "peer", "ratio")
        for part in (converting, reading, training, predicting):
            for name, ours, theirs in part(rows):
                pairs = zip(ours, theirs or (None, None), strict=True)
                row(name, *(cell or "" for a, b in pairs for cell in (a, b, a and b and b / a)))


def measure_call(verb, arguments, options):
    import tfpipe  # pandas is imported above, as in a notebook and as by every peer.

    function = getattr(tfpipe, verb)
    if verb in ("train", "evaluate", "predict", "export", "Predictor"):
        import tfpipe.models  # With it Keras, which tfpipe would import at the call.
    started = time.perf_counter()
    if verb == "Predictor":
        result = function(arguments[0])(pd.read_csv(arguments[1], keep_default_na=False))
    else:
        result = function(*arguments, **options)
    for _ in result if verb == "load" else ():
        pass
    return time.perf_counter() - started


if __name__ == "__main__":
    print(measure_call(*json.loads(sys.argv[1])))
