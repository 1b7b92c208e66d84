"""Each format converted, small and ten times larger, beside pandas or pyarrow only reading it.

The features are a string and a label, so that reading is most of the work. Both sides are timed
in Python with their imports done, as the best of three calls.
"""

import json
import shutil
import sys
import time

import pandas as pd
import pyarrow as pa
import pyarrow.dataset
from harness import WORK, corpus, fresh, heading, row, timed

SMALL_ROWS = 15_000


def write_stream(table, path):
    arrow = pa.Table.from_pandas(table)
    with pa.ipc.new_stream(str(path), arrow.schema) as writer:
        writer.write_table(arrow, max_chunksize=1000)


def write_nested(table, path):
    nested = table.drop(columns="toxic").assign(meta=[{"toxic": n} for n in table.toxic])
    nested.to_json(path, orient="records", lines=True)


FORMATS = {
    "table.csv": (lambda table, path: table.to_csv(path, index=False), pd.read_csv),
    "table.jsonl": (
        lambda table, path: table.to_json(path, orient="records", lines=True),
        lambda path: pd.read_json(path, lines=True),
    ),
    "nested.jsonl": (write_nested, lambda path: pd.read_json(path, lines=True)),
    "records.json": (lambda table, path: table.to_json(path, orient="records"), pd.read_json),
    "columns.json": (pd.DataFrame.to_json, pd.read_json),
    "table.parquet": (pd.DataFrame.to_parquet, pd.read_parquet),
    "partitioned.parquet": (
        lambda table, path: table.to_parquet(path, partition_cols=["toxic"]),
        lambda path: pyarrow.dataset.dataset(path, partitioning="hive").to_table(),
    ),
    "table.feather": (pd.DataFrame.to_feather, pd.read_feather),
    "stream.arrow": (write_stream, lambda path: pa.ipc.open_stream(str(path)).read_all()),
    "table.xlsx": (
        lambda table, path: table.to_excel(path, index=False),
        lambda path: pd.read_excel(path, engine="calamine"),
    ),
}


def best_of_three(call):
    def once():
        shutil.rmtree(WORK / "shards", ignore_errors=True)
        started = time.perf_counter()
        call()
        return time.perf_counter() - started

    return min(once() for _ in range(3))


def measure(name):
    import tfpipe

    path, label = WORK / "formats" / name, "meta.toxic" if "nested" in name else "toxic"
    features = {"comment_text": "string", "toxic": {"kind": "label", "column": label}}
    spec = {"splits": {"train": str(path)}, "features": features}
    return [
        best_of_three(lambda: tfpipe.shard(spec, WORK / "shards")),
        best_of_three(lambda: FORMATS[name][1](path)),
    ]


def run():
    for rows in (SMALL_ROWS, 10 * SMALL_ROWS):
        table = pd.read_csv(corpus(rows, positive=0.1, seed=7), keep_default_na=False)
        # A workbook holds no control characters, and takes a leading = for a formula.
        table["comment_text"] = table.comment_text.str.replace(
            r"[\x00-\x08\x0b-\x1f]|^=+", "", regex=True
        )
        (folder := fresh("formats")).mkdir()
        heading(f"{rows:,} rows, seconds", "tfpipe converts", "the peer only reads")
        for name, (write, _) in FORMATS.items():
            write(table, folder / name)
            row(name, *timed(__file__, name).result)


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1])))
