#!/usr/bin/env bash
# Runs the quick tests, installing what they need first. Arguments go to pytest: `-m slow` runs the others.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"
cd "$ROOT"
exec "$PYTHON" -m pytest -n 2 -m "not slow" "$@"
