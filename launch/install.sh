# Sourced by env.sh, test_lowest.sh and test_newest.sh, which set ROOT.

# install_parallelx FOLDER BASE_PYTHON PINS [ARGUMENT...]
# Creates the environment FOLDER from BASE_PYTHON if it is missing, and installs parallelx there with every extra, at
# the versions that PINS lists one to a line. The ARGUMENTs go to pip. Does nothing if that has been done.
install_parallelx() {
    local folder=$1 base=$2 pins=$3 wanted
    local python="$folder/bin/python" stamp="$folder/.installed" log="$folder/install.log"
    wanted="$(cat "$ROOT/pyproject.toml" - <<<"$pins" | cksum) $ROOT"
    [ -f "$stamp" ] && [ "$(cat "$stamp")" = "$wanted" ] && return
    echo "Installing parallelx and its dependencies in $folder" >&2
    if [ ! -x "$python" ]; then
        "$base" -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "parallelx needs Python 3.11 or later.")' || exit 1
        "$base" -m venv "$folder" || exit 1
    fi
    echo "$pins" >"$folder/pins.txt"
    local install=("$python" -m pip install --constraint "$folder/pins.txt")
    # torch comes first, since DeepSpeed's build looks for it. Its pin names no build, so pip keeps one that is there
    # already, such as +cu126.
    { "${install[@]}" "$(grep '^torch==' <<<"$pins")" &&
        DS_BUILD_OPS=0 "${install[@]}" --editable "$ROOT[deepspeed,finetune,media,optuna,quantization,reports,slurm,dev]" "${@:4}"; } >"$log" 2>&1 || {
        tail -n 20 "$log" >&2
        echo "The installation failed; $log has all of pip's output." >&2
        exit 1
    }
    echo "$wanted" >"$stamp"
}
