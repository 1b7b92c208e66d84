#!/usr/bin/env python3
"""Installs tfpipe into a ready-made environment, such as Colab's or Kaggle's, replacing no package.

    python scripts/install_in_notebook.py [EXTRA...]

pip alone would put `tensorflow` over `tensorflow-cpu`, and upgrade whatever it sees fit.
"""

import configparser
import importlib.metadata
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = {"tensorflow", "tensorflow-cpu", "tensorflow-tpu"}
# These ask for the plain wheel, so what else they need is named here.
WITHOUT_DEPENDENCIES = {"tensorflow-text": [], "keras-hub": ["kagglehub", "regex"]}


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement)[0]).lower()


def installed() -> dict[str, str]:
    found = reversed(list(importlib.metadata.distributions()))  # The first on the path counts.
    return {name_of(each.name): each.version for each in found if each.name}


def requirements(extras: list[str]) -> list[str]:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg", encoding="utf-8")
    known = config["options.extras_require"]
    if unknown := set(extras) - set(known):
        sys.exit(f"There is no extra {unknown.pop()!r}. Choose from: {', '.join(known)}.")
    return " ".join([config["options"]["install_requires"], *map(known.get, extras)]).split()


def pip(*arguments: object) -> None:
    if status := subprocess.call([sys.executable, "-m", "pip", "install", "--quiet", *arguments]):
        sys.exit(status)


def main() -> None:
    before, wanted = installed(), requirements(sys.argv[1:])
    missing = [each for each in wanted if name_of(each) not in before]
    bare = [each for each in missing if name_of(each) in WITHOUT_DEPENDENCIES]
    usual = [each for each in missing if each not in bare and name_of(each) != "tensorflow"]
    usual += [needed for each in bare for needed in WITHOUT_DEPENDENCIES[name_of(each)]]
    if not WHEELS & before.keys():  # It is only to load the data, then.
        usual += [
            each.replace("flow", "flow-cpu") for each in wanted if name_of(each) == "tensorflow"
        ]
    with tempfile.TemporaryDirectory() as scratch:
        kept, source = Path(scratch, "kept.txt"), Path(scratch, "source")
        kept.write_text("".join(f"{name}==={version}\n" for name, version in before.items()))
        if usual:
            pip("--constraint", kept, *usual)
        # tensorflow-text works only with the TensorFlow of its own minor version.
        version = next(v for name, v in installed().items() if name in WHEELS).rpartition(".")[0]
        bare = [f"tensorflow-text=={version}.*" if "tensorflow" in each else each for each in bare]
        # A build writes beside the source, which may be read-only.
        shutil.copytree(ROOT / "tfpipe", source / "tfpipe", copy_function=shutil.copyfile)
        for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
            shutil.copyfile(ROOT / name, source / name)
        pip("--no-deps", *bare, source)


if __name__ == "__main__":
    main()
