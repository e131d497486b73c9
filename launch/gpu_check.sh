#!/usr/bin/env bash
# Runs users' first jobs and the GPU benchmarks, tests and experiments, and writes one file: see docs/clusters.md.
# It needs no network and installs nothing. It takes PARALLELX_PYTHON, or else .venv, or else python3.
set -euo pipefail
own="$(dirname "${BASH_SOURCE[0]}")/../.venv"
[ -f "$own/.installed" ] && fallback="$own/bin/python" || fallback=python3
PARALLELX_PYTHON="${PARALLELX_PYTHON:-$fallback}"
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"
exec "$PYTHON" "$ROOT/benchmarks/gpu_check.py" "$@"
