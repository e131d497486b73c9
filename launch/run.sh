#!/usr/bin/env bash
# Runs a job, installing what it needs first: launch/run.sh model=gpt2 parallel=tp2
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"
exec "$PYTHON" -m parallelx "$@"
