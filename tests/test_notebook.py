"""Runs the notebook's cells, with its install line, in an environment on top of this one."""

import importlib.metadata
import json
import os
import re
import shutil
import site
import subprocess
import venv
from importlib.util import find_spec

import pandas as pd
import pytest
import support
import test_data_specs

SHELL = r'import subprocess; subprocess.run(f"\1", shell=True, check=True)'
VERSIONS = """
import importlib.metadata as m, json
print(json.dumps([tfpipe.__file__, {d.name: m.version(d.name) for d in m.distributions()}]))
"""


@pytest.mark.slow
def test_the_notebook_makes_a_submission_and_replaces_no_package(tmp_path, tiny_bert):
    clone, data, top = tmp_path / "clone", tmp_path / "data", tmp_path / "environment"
    kept = (
        "tfpipe",
        "scripts",
        "data_specs",
        "setup.cfg",
        "pyproject.toml",
        "README.md",
        "LICENSE",
    )
    clone.mkdir()
    for name in kept:
        (shutil.copy if "." in name or name.isupper() else shutil.copytree)(
            support.ROOT / name, clone / name
        )
    spec = clone / "data_specs" / "jigsaw_multilingual.yaml"
    spec.write_text(
        spec.read_text().replace("FacebookAI/xlm-roberta-base", tiny_bert).replace("224", "8")
    )
    data.mkdir()
    test_data_specs.jigsaw_multilingual(data)
    venv.create(top, symlinks=True)
    (next(top.glob("lib/*/site-packages")) / "below.pth").write_text(site.getsitepackages()[0])

    notebook = json.loads((support.ROOT / "examples" / "jigsaw_multilingual.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    cells.insert(1, f"TFPIPE, DATA, WORK, FOLDS = {(str(clone), str(data), 'work', 2)}")
    program = re.sub(r"(?m)^!(.*)", SHELL, "\n".join([*cells, VERSIONS]))
    variables = {"PATH": f"{top / 'bin'}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    variables["KERAS_BACKEND"] = "jax" if find_spec("jax") else "tensorflow"
    done = subprocess.run(
        [top / "bin" / "python", "-c", program],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    submission = pd.read_csv(tmp_path / "submission.csv")
    assert (list(submission), len(submission)) == (["id", "toxic"], 40)
    assert submission.toxic.between(0, 1).all()
    imported, after = json.loads(done.stdout.splitlines()[-1])
    before = importlib.metadata.distributions(path=site.getsitepackages()[:1])
    assert {each.name: each.version for each in before}.items() <= after.items()
    assert imported.startswith(str(top))
    assert len({"tensorflow", "tensorflow_cpu", "tensorflow-cpu"} & after.keys()) == 1


def test_the_bounds_admit_the_notebooks_versions():
    from packaging.requirements import Requirement

    pins = (support.ROOT / "scripts" / "notebook-requirements.txt").read_text()
    pins = dict(re.findall(r"(?m)^(.+?)(?:-cpu)?==(.+)", pins))
    bounds = re.findall(r"(?m)^    ([\w-]+[<>].*)", (support.ROOT / "setup.cfg").read_text())
    bounded = [each for each in map(Requirement, bounds) if each.name in pins]
    assert len(bounded) > 10
    assert [each.name for each in bounded if pins[each.name] not in each.specifier] == []
