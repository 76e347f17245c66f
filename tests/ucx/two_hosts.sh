#!/bin/bash
# Runs jobs without MPI across hosts that are network namespaces.
# Usage: two_hosts.sh LOCKSTEP_RUN UCX_SCENARIO REMOTE_SCENARIO [MLP ARGUMENTS...]
set -euo pipefail

# shellcheck source=tests/support/two_hosts.sh
source "$(dirname "${BASH_SOURCE[0]}")/../support/two_hosts.sh"

launcher=$(realpath "$1") scenario=$(realpath "$2") remote_scenario=$(realpath "$3")
shift 3
export OMP_NUM_THREADS=1
hosts=($$ "$other")
port=29500

# start "RANKS..." COMMAND...: a launcher on each host, with so many ranks. Host N writes to $work/N.
start() {
  local sizes host
  read -ra sizes <<<"$1"
  launchers=()
  ((++port))
  for host in "${!sizes[@]}"; do
    on_host "${hosts[host]}" timeout -k 5 120 "$launcher" --nnodes ${#sizes[@]} --node-rank "$host" --master-addr 192.0.2.1 \
      --master-port "$port" --nproc-per-node "${sizes[host]}" "${@:2}" >"$work/$host" 2>&1 &
    launchers+=($!)
  done
}

fail() {
  tail -n 40 "$work"/[0-9]
  echo "FAILED: $1"
  exit 1
}

# all_end STATUS: every launcher must.
all_end() {
  local each status
  for each in "${launchers[@]}"; do
    wait "$each" && status=0 || status=$?
    ((status == $1)) || fail "a launcher ended with $status, not $1"
  done
  ! grep WRONG "$work"/[0-9] || fail "a wrong result"
}

# expect HOST TEXT...: waits for each.
expect() {
  local text
  for text in "${@:2}"; do
    for _ in $(seq 1200); do
      if grep -qF -- "$text" "$work/$1"; then continue 2; fi
      sleep 0.05
    done
    fail "expected '$text' on host $1"
  done
}

link_bytes() { awk '$1 == "wire:" { print $10 }' /proc/net/dev; }

# Hosts often have a device that leads nowhere, with the same address on each. It comes first in UCX's list.
for host in "${hosts[@]}"; do
  on_host "$host" sh -c 'ip link add docker0 type veth peer name container && ip addr add 172.17.0.1/16 dev docker0 &&
    ip link set container up && ip link set docker0 up'
done
await_link docker0

if (($#)); then
  echo "a model crosses the link once a step, and UCX adds nothing to the output"
  start "2 2" "$@" --max-steps 1
  before=$(link_bytes)
  all_end 0
  between=$(link_bytes)
  start "2 2" "$@" --max-steps 5 --json
  all_end 0
  expect 0 "4 ranks on 2 hosts, cpu, shared memory and UCX"
  ! grep -E 'UCX (says| +DIAG)' "$work"/[0-9] || fail "UCX complained"
  percent=$((100 * ($(link_bytes) - 2 * between + before) / (4 * 4 * 535818)))
  ((percent >= 90 && percent <= 110)) || fail "$percent% of a model crossed in a step"
fi

echo "remote calls cross the link, and a killed callee is named on the other host"
before=$(link_bytes)
SCENARIO_LINK=ucx start "2 1" "$remote_scenario" soak
all_end 0
expect 0 "done 0" "done 1"
expect 1 "done 2"
(($(link_bytes) - before > 1000000)) || fail "the calls did not cross the link"
SCENARIO_LINK=ucx start "1 2" "$remote_scenario" kill-callee
expect 0 "caught 0: rank 1: "
wait "${launchers[@]}" || true

echo "a link that is down for a moment is waited for"
start "2 1" "$scenario" stop
expect 0 "joined 1"
stopped=$(sed -n 's/.*joined 1 .*pid //p' "$work/0")
until grep -q '^State:.T' "/proc/$stopped/status"; do sleep 0.02; done
ip link set wire down
kill -CONT "$stopped"
sleep 1
ip link set wire up
all_end 0
await_link wire

echo "a cut link is named on both sides"
LOCKSTEP_TIMEOUT=3 start "2 1" "$scenario" steady
expect 0 "training 0" "training 1"
expect 1 "training 2"
ip link set wire down
expect 0 "lockstep: rank 2: has not answered" "the network is down"
expect 1 "caught 2: rank 0: has not answered"
all_end 1
ip link set wire up
await_link wire

echo "SIGHUP ends a rank, though UCX would take it"
start "1 1" "$scenario" steady
expect 1 "training 1"
kill -HUP "$(sed -n 's/.*joined 1 .*pid //p' "$work/1")"
expect 1 "killed by signal 1"
wait "${launchers[@]}" || true

echo "Ctrl-C on one host is named on the other"
start "1 1" "$scenario" steady
expect 0 "training 0"
kill -INT "$(sed -n 's/^PPid:\s*//p' "/proc/$(sed -n 's/.*joined 0 .*pid //p' "$work/0")/status")"
expect 1 "the launcher of host 0 (first) was stopped by signal 2"
wait "${launchers[@]}" || true

echo "a device that does not reach the other host is named"
UCX_NET_DEVICES=docker0 start "1 1" "$scenario" sound
all_end 1
expect 0 "through UCX" UCX_NET_DEVICES

if (($#)); then
  echo "three unequal hosts train to the weights of one rank"
  add_host third 192.0.2.3 spur
  hosts+=("${host_processes[-1]}")
  ip addr del 192.0.2.1/24 dev wire
  ip link add switch type bridge
  ip addr add 192.0.2.1/24 dev switch
  for link in wire spur; do ip link set "$link" master switch up; done
  ip link set switch up
  await_link switch
  on_host "${hosts[2]}" sh -c 'until ip link show wire | grep -q "state UP"; do sleep 0.02; done'
  on_other ip neigh flush all
  "$@" --reproducible --nproc-per-node 1 --save "$work/one" >"$work/0" 2>&1
  start "3 1 2" "$@" --reproducible --save "$work/three"
  all_end 0
  expect 0 "6 ranks on 3 hosts"
  cmp "$work/one" "$work/three"

  echo "the majority goes on when host 0 is cut off, and host 0 does not"
  result=$("$SURVIVOR" | grep -o 'result [0-9]*')
  SURVIVOR_FAULTS="0 1 12 stop" LOCKSTEP_TIMEOUT=4 start "1 1 2" --min-ranks 1 "$SURVIVOR"
  expect 0 "joined 0"
  stopped=$(sed -n 's/^joined 0 as process //p' "$work/0")
  until grep -q '^State:.T' "/proc/$stopped/status"; do sleep 0.02; done
  on_other ip route add blackhole 192.0.2.1
  on_host "${hosts[2]}" ip route add blackhole 192.0.2.1
  kill -CONT "$stopped"
  wait "${launchers[0]}" && fail "host 0 went on alone"
  expect 0 "only a majority goes on"
  launchers=("${launchers[@]:1}")
  all_end 0
  expect 1 "host 0 (first) is lost" "resumes after 10 from memory" "$result on rank 0 of 3"
fi
echo passed
