"""What the benchmark suites share: inputs, timed processes, and tables."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import yaml

HERE = Path(__file__).resolve().parent
DATA = Path(os.environ.get("TFPIPE_TEST_DATA", HERE.parent.parent / "shared" / "data")).resolve()
WORK = Path(
    os.environ.get("TFPIPE_BENCHMARK_DIR", Path(tempfile.gettempdir(), "tfpipe-benchmarks"))
)
BERT, XLMR = "google-bert/bert-base-uncased", "FacebookAI/xlm-roberta-base"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TINY = "google/bert_uncased_L-2_H-128_A-2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RESNET = "timm/resnet18.a1_in1k"


@dataclass(frozen=True)
class Timed:
    seconds: float
    megabytes: float
    """The peak resident size of its largest process."""
    output: str

    @property
    def result(self):
        return json.loads(self.output.splitlines()[-1])


def timed(*arguments, **variables):
    """Runs Python with `arguments`, in a process of its own."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            stdout=output,
            stderr=errors,
            env=os.environ | variables,
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            raise RuntimeError(f"{arguments} failed:\n{errors.read()[-2000:]}")
        return Timed(seconds, usage.ru_maxrss / 1000, output.read())


def command(*arguments):
    return timed("-m", "tfpipe", *arguments)


def peer(script, *arguments):
    """tfpipe always runs first and fills the model cache, so a peer need not wait for the hub."""
    return timed(HERE / "peers" / f"{script}.py", *arguments, HF_HUB_OFFLINE="1")


def fresh(name):
    shutil.rmtree(WORK / name, ignore_errors=True)
    return WORK / name


def corpus(rows, language="english", positive=0.05, seed=0):
    path = WORK / f"{language}-{rows}-{positive}-{seed}.csv"
    if not path.exists():
        options = {"rows": rows, "language": language, "positive": positive, "seed": seed}
        flags = [f"--{key}={value}" for key, value in options.items()]
        timed(HERE / "make_corpus.py", path.with_suffix(".part"), *flags)
        path.with_suffix(".part").rename(path)
    return path


def goemotions(name, label):
    """One of its files, with `y` for whether a row has the label of that number."""
    import pandas as pd

    source = DATA / "goemotions" / f"{name}.tsv"
    table = pd.read_csv(source, sep="\t", names=["text", "labels", "id"], dtype=str)
    return table.assign(y=[int(label in labels.split(",")) for labels in table.labels])


def write_spec(splits, features, **rest):
    path = WORK / "spec.yaml"
    path.write_text(
        yaml.safe_dump(
            json.loads(json.dumps({"splits": splits, "features": features, **rest}, default=str))
        )
    )
    return path


def text_spec(train, tokenizer=BERT, **more_splits):
    text = {"kind": "text", "tokenizer": tokenizer, "max_length": 256}
    return write_spec(
        {"train": train, **more_splits}, {"id": "string", "comment_text": text, "toxic": "label"}
    )


def shard(spec, name="shards"):
    return command("shard", spec, "-o", fresh(name))


def train(shards, *options, name="run"):
    command("train", shards, "-o", fresh(name), *options)
    return json.loads((WORK / name / "metrics.json").read_text())


def precision_like(metrics):
    """Trainer's flags for a tfpipe run's precision. Emulated bfloat16 would only slow it."""
    return ["--bf16"] * ("bfloat16" in metrics["train"]["hardware"])


def heading(*columns):
    print()
    row(*columns)
    row(*["---"] * len(columns))


def row(*cells):
    def shown(cell):
        if not isinstance(cell, int | float):
            return str(cell)
        return f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.3g}"

    print("| " + " | ".join(map(shown, cells)) + " |", flush=True)


def against(value, target):
    return f"{value:.3g} (target {target}{'' if value >= target else ', MISSED'})"
