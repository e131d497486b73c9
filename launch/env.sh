# Sourced by the other scripts. Sets ROOT and PYTHON.
# PYTHON is that of .venv, which is brought to the tested versions first. If PARALLELX_PYTHON names another
# interpreter, that one runs this checkout as it is, and nothing is installed.
ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
source "$ROOT/launch/install.sh"

if [ -n "${PARALLELX_PYTHON:-}" ]; then
    PYTHON="$("$PARALLELX_PYTHON" -c 'import sys; sys.version_info >= (3, 11) and print(sys.executable)')" || true
    if [ -z "$PYTHON" ]; then
        echo "PARALLELX_PYTHON=$PARALLELX_PYTHON is not Python 3.11 or later. Name the program, as in venv/bin/python." >&2
        exit 1
    fi
    # Absolute, for the scripts that this one starts from other folders.
    export PARALLELX_PYTHON="$PYTHON" PYTHONPATH="$ROOT${PYTHONPATH:+:$PYTHONPATH}"
else
    PYTHON="$ROOT/.venv/bin/python"
    # Tests of `parallelx check` run TRL, which needs more than the lower bounds in pyproject.toml.
    install_parallelx "$ROOT/.venv" python3 "$(cat "$ROOT/launch/constraints.txt")" trl
fi
