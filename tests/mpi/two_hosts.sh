#!/bin/bash
# Runs jobs across two hosts that are network namespaces.
# Usage: two_hosts.sh MPI_SCENARIO [TRAINER ARGUMENTS...]
# With a trainer, it also checks that two hosts save the very weights that one host does.
set -euo pipefail

# shellcheck source=tests/support/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/two_hosts.sh"

scenario=$(realpath "$1")
shift
across() { mpirun_across --host 192.0.2.1:2,192.0.2.2:1 -n 3 "$@"; }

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
