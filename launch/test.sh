#!/usr/bin/env bash
# Runs the quick tests, installing what they need first. Arguments go to pytest: `-m slow` and `-m breadth` run the
# other tiers.
set -euo pipefail
source "$(dirname "${BASH_SOURCE[0]}")/env.sh"
cd "$ROOT"
# Tests start hundreds of processes. Where PYTHONDONTWRITEBYTECODE is set, each would compile the package anew.
"$PYTHON" -m compileall -q parallelx tests
exec "$PYTHON" -m pytest -n 2 --dist worksteal -m "not slow and not breadth" "$@"
