#!/usr/bin/env bash
# Runs wholemem-bench on two emulated nodes: network namespaces joined by a slow link. Needs root.
#   scripts/slow-link.sh MBIT RANKS_PER_NODE gather --layout plain,distributed,hierarchy ...
set -euo pipefail
if [ $# -lt 3 ]; then
    sed -n '2,3s/^# //p' "$0" >&2
    exit 2
fi
mbit=$1 each=$2
shift 2
bench=${WHOLEMEM_BENCH:-$(dirname "$0")/../target/release/wholemem-bench}
near=wholemem-$$-0 far=wholemem-$$-1
trap 'ip netns delete $near; ip netns delete $far' EXIT

ip netns add $near
ip netns add $far
ip link add slow netns $near type veth peer name slow netns $far
host=0
for node in $near $far; do
    host=$((host + 1))
    ip -n $node address add 10.77.0.$host/24 dev slow
    ip -n $node link set lo up
    ip -n $node link set slow up
    tc -n $node qdisc add dev slow root tbf rate "${mbit}mbit" burst 128kb latency 100ms
done

# The far ranks reach mpirun over the link. MPI must use TCP, or it would take shared memory past it.
export PMIX_MCA_ptl_base_remote_connections=1
export PMIX_MCA_ptl_base_if_include=slow
rank=("$bench" "$@" --device cpu --ranks-per-node "$each" --interface slow)
ip netns exec $near mpirun --allow-run-as-root --oversubscribe --bind-to none \
    --mca pml ob1 --mca btl tcp,self --mca btl_tcp_if_include slow \
    -n "$each" "${rank[@]}" : -n "$each" ip netns exec $far "${rank[@]}"
