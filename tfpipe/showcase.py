"""`tfpipe demo`: shard, train and predict on docstrings, labelled by the package they come from."""

import ast
import csv
import itertools
import random
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import yaml

import tfpipe
from tfpipe.plumbing import folders, storage
from tfpipe.plumbing.arguments import checked

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# All are tfpipe's own dependencies. The counts are uneven on purpose.
ROWS = {"pandas": 900, "matplotlib": 300, "keras": 200, "huggingface_hub": 100}

_SPEC = {
    "splits": {"train": "docstrings.csv"},
    "holdout": {"validation": 0.2, "stratify": "package"},
    "features": {
        "id": {"kind": "string"},
        "text": {"kind": "text", "tokenizer": MODEL, "max_length": 48},
        "package": {"kind": "label"},
    },
}
_OUR_FILES = {"docstrings.csv", "spec.yaml", "shards", "run", "predictions.csv"}
_SHORTEST = 40


@checked
def demo(output: storage.PathLike = "tfpipe-demo") -> dict[str, Any]:
    """Runs the whole pipeline in the folder `output`, and returns the run's metrics."""
    folder = Path(output)
    present = {path.name for path in folder.glob("[!.]*")}
    spec, text = folder / "spec.yaml", yaml.safe_dump(_SPEC, sort_keys=False)
    if present - _OUR_FILES or (present and not (spec.exists() and spec.read_text() == text)):
        raise folders.occupied(folder, present, "the demo")
    folder.mkdir(parents=True, exist_ok=True)
    spec.write_text(text)
    with open(folder / "docstrings.csv", "w", newline="", encoding="utf-8") as file:
        rows = (row for name in ROWS for row in itertools.islice(_docstrings(name), ROWS[name]))
        csv.writer(file).writerows([("id", "text", "package"), *rows])

    shards, run, predictions = folder / "shards", folder / "run", folder / "predictions.csv"
    _show(f"shard {spec} -o {shards}")
    tfpipe.shard(spec, shards)
    _show(f"train {shards} --model {MODEL} --target package --epochs 1 -o {run}")
    metrics = tfpipe.train(shards, run, model=MODEL, target="package", epochs=1)
    _show(f"predict {run} {shards} --split validation -o {predictions}")
    tfpipe.predict(run, shards, predictions, split="validation")
    return metrics


def _show(command: str) -> None:
    print(f"$ tfpipe {command}", file=sys.stderr)


def _docstrings(package: str) -> Iterator[tuple[str, str, str]]:
    """Read from the source files, so that nothing is imported. No text comes twice."""
    found = find_spec(package)
    assert found is not None
    root = Path(found.origin or "").parent
    files = sorted(
        path for path in root.rglob("*.py") if "tests" not in path.relative_to(root).parts
    )
    random.Random(0).shuffle(files)
    seen = set()
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                text = " ".join((ast.get_docstring(node) or "").split())[:400]
                if len(text) >= _SHORTEST and text[:_SHORTEST] not in seen:
                    seen.add(text[:_SHORTEST])
                    yield f"{path.relative_to(root.parent).as_posix()}:{node.name}", text, package
