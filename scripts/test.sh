#!/usr/bin/env bash
# Runs the tests, after installing what they need into .venv. Arguments go to pytest.
# With `-m slow` it runs those that compile, which it otherwise leaves out. Most need the extra [jax].
set -euo pipefail
cd "$(dirname "$0")/.."
# Many tests start a process, and each would compile TensorFlow's source again.
unset PYTHONDONTWRITEBYTECODE
[ -d .venv ] || "python$(<.python-version)" -m venv .venv
.venv/bin/python -m pip install --quiet --no-compile --editable ".[dev]"
# One more than the cores, since many tests wait for a process or a retry.
workers=$(($(getconf _NPROCESSORS_ONLN) + 1))
exec .venv/bin/python -m pytest --numprocesses "$workers" --maxprocesses 4 --dist worksteal \
  -m "not slow" "$@"
