#!/usr/bin/env bash
# Installs tfpipe beside the TPU build of TensorFlow, in a new virtual environment.
#
#   scripts/setup_tpu_vm.sh [VENV]      default: .venv-tpu
#
# PYTHON names a Python 3.11. WITHOUT_LIBTPU=1 leaves the TPU runtime out, for a machine with no TPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:-.venv-tpu}

"${PYTHON:-python3.11}" -m venv "$venv"
"$venv/bin/python" -m pip install --quiet uv
pins=$(cat "$root/scripts/tpu-requirements.txt")
if [ -n "${WITHOUT_LIBTPU:-}" ]; then
  pins=$(grep -v '^libtpu' <<<"$pins")
fi
# --no-deps, so that nothing puts the plain tensorflow wheel over the TPU one.
"$venv/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" --no-deps \
  --requirements - --editable "$root" <<<"$pins"
echo "Ready: . $venv/bin/activate"
