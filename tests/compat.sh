#!/usr/bin/env bash
# Builds and smoke-tests against the oldest torch, a CPU-only build and the newest release.
# CPU_TORCH holds pip's arguments for the CPU-only build. The environments are kept in COMPAT_DIR.
set -euo pipefail
cd "$(dirname "$0")/.."

try() {
  local venv="${COMPAT_DIR:-.venv-compat}/$1" expectation=$2
  shift 2
  [ -d "$venv" ] || python3 -m venv "$venv"
  "$venv/bin/pip" install --quiet "$@"
  "$venv/bin/pip" install --quiet cmake ninja numpy pytest
  "$venv/bin/python" -c "import torch; print('== torch', torch.__version__); assert $expectation"
  "$venv/bin/python" -m fusedtp check
  "$venv/bin/python" -m pytest -q -m 'smoke and not soak'
}

try oldest 'torch.__version__.startswith("2.11")' 'torch==2.11.*'
# shellcheck disable=SC2086
try cpu 'torch.version.cuda is None' ${CPU_TORCH:-torch --index-url https://download.pytorch.org/whl/cpu}
try newest 'torch.version.cuda' --upgrade torch
