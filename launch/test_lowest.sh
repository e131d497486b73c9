#!/usr/bin/env bash
# Runs launch/test.sh, with the same arguments, on Python 3.12 and exactly the lower bounds in pyproject.toml.
# They are installed in .venv-lowest, or in the folder that PARALLELX_LOWEST_VENV names.
set -euo pipefail
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
source "$ROOT/launch/install.sh"
folder=${PARALLELX_LOWEST_VENV:-$ROOT/.venv-lowest}
[[ $folder = /* ]] || folder=$PWD/$folder

if [ ! -x "$folder/bin/python" ] && ! python3.12 -c ''; then
    echo "This needs python3.12 on PATH. With pyenv, set PYENV_VERSION=3.12." >&2
    exit 1
fi
pins=$(grep -oE '"[a-z0-9-]+>=[0-9.]+' "$ROOT/pyproject.toml" | sed 's/"//; s/>=/==/')
# Unlike --constraint, the variable also reaches the environment in which pip builds parallelx. It splits at spaces.
PIP_CONSTRAINT="file://${folder// /%20}/pins.txt" install_parallelx "$folder" python3.12 "$pins"
PARALLELX_PYTHON="$folder/bin/python" exec "$ROOT/launch/test.sh" "$@"
