#!/bin/bash
# Makes two hosts out of network namespaces, joined by one link, and runs jobs across them. Nothing outside the
# namespaces is touched.
# Usage: two_hosts.sh MPI_SCENARIO [TRAINER ARGUMENTS...]
# With a trainer, it also checks that two hosts save the very weights that one host does.
set -euo pipefail

if [ -z "${TWO_HOSTS_INSIDE:-}" ]; then
  for flags in -nu -rnu; do
    if unshare "$flags" ip link add name one type veth peer name two 2>/dev/null; then
      TWO_HOSTS_INSIDE=1 exec unshare "$flags" "$0" "$@"
    fi
  done
  echo "skipped: needs iproute2, and the privilege to make network namespaces"
  exit 77
fi

scenario=$(realpath "$1")
shift
work=$(mktemp -d)
unshare -nu sleep 3600 &
other=$!
trap 'kill "$other"; rm -rf "$work"' EXIT
while [ "$(readlink "/proc/$other/ns/net")" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done

on_other() { nsenter -t "$other" -n -u "$@"; }
ip link add wire type veth peer name wire netns "$other"
hostname first
on_other hostname second
set_up() { echo "ip link set lo up && ip addr add $1/24 dev wire && ip link set wire up"; }
sh -c "$(set_up 192.0.2.1)"
on_other sh -c "$(set_up 192.0.2.2)"

# Stands in for ssh: mpirun gives it a host, then a command.
printf '#!/bin/sh\nshift\nexec nsenter -t %s -n -u sh -c "$*"\n' "$other" >"$work/enter"
chmod +x "$work/enter"
export OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
across() {
  timeout -k 5 120 mpirun.openmpi --mca plm_rsh_agent "$work/enter" --mca btl self,vader,tcp --mca mpi_yield_when_idle 1 \
    --mca rtc ^hwloc --bind-to none --host 192.0.2.1:2,192.0.2.2:1 -n 3 "$@"
}

expect() {
  local log=$1 text
  shift
  for text in "$@"; do
    if ! grep -qF -- "$text" "$log"; then
      cat "$log"
      echo "FAILED: expected '$text'"
      exit 1
    fi
  done
  if grep WRONG "$log"; then exit 1; fi
}

echo "ranks meet through MPI"
across "$scenario" soak >"$work/log" 2>&1 || echo WRONG status >>"$work/log"
expect "$work/log" "3 ranks on 2 hosts" "joined 2 of 3, local 0 of 1" "done 0" "done 1" "done 2"

echo "ranks meet at the master address, with a token"
across -x MASTER_ADDR=192.0.2.1 -x LOCKSTEP_TOKEN=word "$scenario" sound >"$work/log" 2>&1 || echo WRONG status >>"$work/log"
expect "$work/log" "3 ranks on 2 hosts" "done 0" "done 2"

echo "ranks started by hand learn that they are on two hosts, and that MPI did not start them"
by_hand=(env WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 LOCKSTEP_TIMEOUT=60)
on_other "${by_hand[@]}" RANK=1 "$scenario" sound >"$work/other" 2>&1 &
rank=$!
"${by_hand[@]}" RANK=0 "$scenario" sound >"$work/log" 2>&1 && echo WRONG status >>"$work/log"
wait "$rank" && echo WRONG status >>"$work/other"
expect "$work/other" "joined 1 of 2, local 0 of 1" "start the program with mpirun"
expect "$work/log" "start the program with mpirun"

if [ $# -gt 0 ]; then
  echo "two hosts train to the weights of one"
  OMP_NUM_THREADS=1 "$@" --nproc-per-node 3 --save "$work/one"
  across -x OMP_NUM_THREADS=1 "$@" --save "$work/two" 2>&1 | tee "$work/log"
  expect "$work/log" "on 2 hosts" MPI
  cmp "$work/one" "$work/two"
fi

echo "a cut link is named on both sides"
# mpirun's own forwarding of output crosses the link too, so each rank writes to a file.
# shellcheck disable=SC2016
across -x LOCKSTEP_TIMEOUT=3 sh -c 'exec "$0" steady >"$1/rank$OMPI_COMM_WORLD_RANK" 2>&1' "$scenario" "$work" \
  >"$work/log" 2>&1 &
job=$!
wait_for() {
  for _ in $(seq 1200); do
    if grep -qsF "$2" "$1"; then return; fi
    sleep 0.05
  done
  expect "$1" "$2"
}
for rank in 0 1 2; do wait_for "$work/rank$rank" training; done
ip link set wire down
wait_for "$work/rank0" "lockstep: rank 2: has not answered"
wait_for "$work/rank2" "caught 2: rank 0: has not answered"
expect "$work/rank0" "the network is down"
ip link set wire up
if wait "$job"; then exit 1; fi
echo passed
