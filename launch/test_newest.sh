#!/usr/bin/env bash
# Runs launch/test.sh, with the same arguments, on what `pip install .` takes today: the last minor version that
# pyproject.toml admits of each bounded library, and the newest of all others.
# They are installed in .venv-newest, or in the folder that PARALLELX_NEWEST_VENV names, and upgraded once a day.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
source "$ROOT/launch/install.sh"
folder=${PARALLELX_NEWEST_VENV:-$ROOT/.venv-newest}
[[ $folder = /* ]] || folder=$PWD/$folder

# "torch>=2.11,<2.17" gives torch==2.16.*, so that an index which lacks it fails instead of offering an older one.
pins=$(sed -nE 's/.*"([a-z0-9-]+)>=[0-9.]+,<([0-9]+)\.([0-9]+)".*/\1 \2 \3/p' "$ROOT/pyproject.toml" |
    awk '{ print $1 "==" $2 "." $3 - 1 ".*" }')
install_parallelx "$folder" python3 "# $(date +%F)"$'\n'"$pins" --upgrade --upgrade-strategy eager trl
PARALLELX_PYTHON="$folder/bin/python" exec "$ROOT/launch/test.sh" "$@"
