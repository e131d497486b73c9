#!/usr/bin/env bash
# Runs parallelx as a Slurm job, one task for each rank. Submit it from the checkout; see docs/clusters.md.
#
#   sbatch --nodes=2 --ntasks-per-node=2 --gpus-per-node=2 launch/slurm.sbatch model=gpt2 parallel=tp2_pp2
#
#SBATCH --job-name=parallelx
#SBATCH --time=01:00:00
#SBATCH --open-mode=append
set -euo pipefail

# Slurm runs a copy of this file, so its own path does not lead to the checkout.
checkout=${PARALLELX_ROOT:-$SLURM_SUBMIT_DIR}
if [[ ! -f $checkout/launch/env.sh ]]; then
    echo "$checkout is not a parallelx checkout. Submit from one, or set PARALLELX_ROOT." >&2
    exit 2
fi
source "$checkout/launch/env.sh"

PARALLELX_CLUSTER_KEY=$("$PYTHON" -c "import secrets; print(secrets.token_hex())")
export PARALLELX_CLUSTER_KEY

# Unbound, so that the one-process reference can use as many cores as the ranks it is compared with.
options=(--cpu-bind=none --kill-on-bad-exit=1)
# Some releases of srun do not inherit sbatch's number. Without one, the tasks share all of the job's CPUs.
if [[ -n ${SLURM_CPUS_PER_TASK:-} ]]; then
    options+=(--cpus-per-task="$SLURM_CPUS_PER_TASK")
fi
exec srun "${options[@]}" "$PYTHON" -m parallelx "$@"
