#!/bin/bash
# Takes down the link between two hosts that are network namespaces.
# Usage: link_down.sh MPI_SCENARIO briefly|for-good
set -euo pipefail

# shellcheck source=tests/support/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/two_hosts.sh"
scenario=$(realpath "$1")

fail() {
  tail -n 20 "$work"/rank*
  echo "FAILED: $1"
  exit 1
}

wait_for() {
  for _ in $(seq 1200); do
    if grep -qs "$2" "$work/$1"; then return; fi
    sleep 0.1
  done
  fail "expected '$2' in $1"
}

# Rank 1 has said that it leaves, and the answer is sent while the link is down.
briefly() {
  local first second by_hand=(env WORLD_SIZE=2 MASTER_ADDR=192.0.2.1 MASTER_PORT=29500 LOCKSTEP_TIMEOUT=60)
  "${by_hand[@]}" RANK=0 "SCENARIO_ARGUMENT=$work/cue" "$scenario" ending on-cue >"$work/rank0" 2>&1 &
  first=$!
  on_other "${by_hand[@]}" RANK=1 "$scenario" ending on-cue >"$work/rank1" 2>&1 &
  second=$!
  wait_for rank1 leaving
  sleep 0.3
  ip link set wire down
  touch "$work/cue"
  wait_for rank0 leaving
  sleep 2
  ip link set wire up
  wait "$first" || fail "rank 0 failed"
  wait "$second" || fail "rank 1 failed"
}

# The ranks on both sides name the cause and exit, whatever mpirun does.
for_good() {
  local job rank
  # mpirun's own forwarding of output crosses the link too, so each rank writes to a file.
  # shellcheck disable=SC2016
  mpirun_across --host 192.0.2.1:1,192.0.2.2:1 -n 2 -x LOCKSTEP_TIMEOUT=5 --mca orte_abort_on_non_zero_status 0 \
    sh -c 'exec >"$1/rank$OMPI_COMM_WORLD_RANK" 2>&1; "$0" steady; echo "status $?"' "$scenario" "$work" &
  job=$!
  for rank in 0 1; do wait_for "rank$rank" training; done
  ip link set wire down
  for rank in 0 1; do
    wait_for "rank$rank" "caught $rank: rank $((1 - rank)): has not answered"
    wait_for "rank$rank" "status 1$"
  done
  ip link set wire up
  wait "$job" || true
}

"${2/-/_}"
echo passed
