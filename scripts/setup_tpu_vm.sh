#!/usr/bin/env bash
# Installs tfpipe beside the TPU build of TensorFlow, in a new virtual environment.
#
#   scripts/setup_tpu_vm.sh [VENV]      default: .venv-tpu
#
# Any python3 with pip will do: uv fetches Python 3.13 if the machine has none.
# WITHOUT_LIBTPU=1 leaves the TPU runtime out, for a machine with no TPU.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
venv=${1:-.venv-tpu}
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

python3 -m pip install --quiet --target "$tools" uv
"$tools/bin/uv" venv --quiet --system-certs --allow-existing --python 3.13 "$venv"
pins=$(cat "$root/scripts/tpu-requirements.txt")
if [ -n "${WITHOUT_LIBTPU:-}" ]; then
  pins=$(grep -v '^libtpu' <<<"$pins")
fi
# --no-deps, so that nothing puts the plain tensorflow wheel over the TPU one.
"$tools/bin/uv" pip install --quiet --system-certs --python "$venv/bin/python" --no-deps \
  --requirements - --editable "$root" uv <<<"$pins"
echo "Ready: . $venv/bin/activate"
