# Sourced by the other scripts. Creates .venv with the tested versions if it is missing or out of date,
# and sets ROOT and PYTHON.
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
PYTHON="$ROOT/.venv/bin/python"

install_parallelx() {
    local stamp="$ROOT/.venv/.installed" wanted
    wanted="$(cat "$ROOT/pyproject.toml" "$ROOT/launch/constraints.txt" | cksum) $ROOT"
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && return
    echo "Installing parallelx and its dependencies in $ROOT/.venv" >&2
    if [ ! -x "$PYTHON" ]; then
        python3 -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "parallelx needs Python 3.11 or later.")' || exit 1
        python3 -m venv "$ROOT/.venv" || exit 1
    fi
    local log="$ROOT/.venv/install.log" pins=(--constraint "$ROOT/launch/constraints.txt")
    # torch comes first and by its exact version, since DeepSpeed's build looks for it.
    { "$PYTHON" -m pip install "${pins[@]}" "$(grep '^torch==' "$ROOT/launch/constraints.txt")" &&
        DS_BUILD_OPS=0 "$PYTHON" -m pip install "${pins[@]}" --editable "$ROOT[deepspeed,reports,slurm,dev]"; } >"$log" 2>&1 || {
        tail -n 20 "$log" >&2
        echo "The installation failed; $log has all of pip's output." >&2
        exit 1
    }
    echo "$wanted" >"$stamp"
}

install_parallelx
