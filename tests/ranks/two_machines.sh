#!/usr/bin/env bash
# Runs a job under torchrun on two pretend machines of two ranks each. Each has its own network namespace,
# /dev/shm, temporary folder and working folder. Needs Linux and root.
#
#   tests/ranks/two_machines.sh [OVERRIDE...]
set -euo pipefail

checkout=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
[[ $# -gt 0 ]] || set -- model=gpt2 model.size=tiny parallel=tp2_pp2 task=train
work=$(mktemp -d)
name=parallelx-$$
launchers=()

clean_up() {
    for pid in $(jobs -p); do kill "$pid" 2>/dev/null || true; done
    wait
    for node in 0 1; do ip netns delete "$name-$node" || true; done
}
trap clean_up EXIT

ip netns add "$name-0"
ip netns add "$name-1"
ip link add wire0 netns "$name-0" type veth peer name wire1 netns "$name-1"

for node in 0 1; do
    ip -n "$name-$node" address add "192.0.2.$((node + 1))/24" dev "wire$node"
    ip -n "$name-$node" link set "wire$node" up
    ip -n "$name-$node" link set lo up
    mkdir "$work/node$node"
    # `ip netns exec` also gives private mounts. With its own folder mounted over $work, a machine cannot see
    # the other's files.
    ip netns exec "$name-$node" bash -ec '
        mount --bind "$1/node$2" "$1"
        mount -t tmpfs tmpfs /dev/shm
        cd "$1"
        mkdir temp
        export TMPDIR=$1/temp
        exec "${@:3}"
    ' machine "$work" "$node" "$checkout/launch/torchrun.sh" \
        --nnodes=2 --node-rank="$node" --nproc-per-node=2 --master-addr=192.0.2.1 -- wandb.mode=offline "$@" &
    launchers+=($!)
done

for pid in "${launchers[@]}"; do wait "$pid"; done

fail() {
    echo "$1 (files are in $work)" >&2
    exit 1
}
[[ -n $(find "$work/node0" -name result.json) ]] || fail "The lead wrote no result"
[[ -z $(find "$work/node1" -type f -not -path "*/temp/*") ]] || fail "The second machine wrote output"
[[ -z $(find "$work"/node?/temp -name "parallelx-*") ]] || fail "A scratch folder was left behind"
echo "Passed on two machines. Results are in $work/node0."
