#!/usr/bin/env bash
# Runs parallelx under torchrun. Start it once on every machine; see docs/clusters.md.
#
#   launch/torchrun.sh --nnodes=2 --node-rank=0 --nproc-per-node=2 --master-addr=gpu01 -- model=gpt2 parallel=tp2_pp2
set -euo pipefail

options=()
while [[ $# -gt 0 && $1 != -- ]]; do
    options+=("$1")
    shift
done
if [[ $# -eq 0 || ${#options[@]} -eq 0 ]]; then
    echo "usage: $0 TORCHRUN_OPTION... -- [OVERRIDE...]" >&2
    exit 2
fi
shift

source "$(dirname "${BASH_SOURCE[0]}")/env.sh"

# On one machine the key can travel in the environment, which unlike torchrun's store is private.
if [[ -z ${PARALLELX_CLUSTER_KEY:-} && -z ${PET_NNODES:-} && ${options[*]} != *--nnodes* ]]; then
    PARALLELX_CLUSTER_KEY=$("$PYTHON" -c "import secrets; print(secrets.token_hex())")
    export PARALLELX_CLUSTER_KEY
fi

exec "$PYTHON" -m torch.distributed.run "${options[@]}" -m parallelx "$@"
