#!/bin/bash
# Starts one binary, with no flags of its own for the purpose, under a real launcher.
# Usage: launchers.sh torchrun|openmpi|mpich|slurm SCENARIO [TRAINER ARGUMENTS...]
# With a trainer, it also checks that the launcher's ranks save the very weights that self-started ranks do.
# torchrun's store and Slurm listen on every interface, so all of it runs in a network namespace of its own.
set -euo pipefail

skip() {
  echo "skipped: $1"
  exit 77
}

launcher=$1
python=${LOCKSTEP_PYTHON:-python3}
if [ -z "${LAUNCHERS_INSIDE:-}" ]; then
  case $launcher in
    torchrun)
      if ! "$python" -c 'import importlib.util as u, sys; sys.exit(not u.find_spec("torch"))'; then
        [ -n "${LOCKSTEP_NEED_PYTORCH:-}" ] || skip "no PyTorch"
        echo "FAILED: $python has no PyTorch"
        exit 1
      fi
      ;;
    slurm) [[ $(command -v slurmd) && $(command -v slurmctld) && $(id -u) = 0 ]] || skip "no Slurm, or not root" ;;
    *) command -v "mpirun.$launcher" >/dev/null || skip "no mpirun.$launcher" ;;
  esac
  for flags in -nu -rnu; do
    if unshare "$flags" ip link set lo up 2>/dev/null; then LAUNCHERS_INSIDE=1 exec unshare "$flags" "$0" "$@"; fi
  done
  skip "needs iproute2, and the privilege to make a network namespace"
fi

ip link set lo up
hostname localhost
scenario=$(realpath "$2")
shift 2
work=$(mktemp -d)
daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null && wait; rm -rf "$work"' EXIT
export LOCKSTEP_TIMEOUT=120 OMP_NUM_THREADS=1 OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1

# expect succeeds|fails TEXT... -- COMMAND...
expect() {
  local wanted=$1 got=succeeds texts=() text
  shift
  while [ "$1" != -- ]; do texts+=("$1") && shift; done
  shift
  echo "${*:1:12}"
  "$@" >"$work/log" 2>&1 || got=fails
  for text in "${texts[@]}"; do grep -qF -- "$text" "$work/log" || got="lacks '$text'"; done
  if grep -q WRONG "$work/log"; then got="gives wrong data"; fi
  if [ "$got" != "$wanted" ]; then
    cat "$work/log"
    echo "FAILED: it $got"
    exit 1
  fi
}

# wait_for_lines COUNT PATTERN FILE
wait_for_lines() {
  for _ in $(seq 1200); do
    if [ "$(grep -c "$2" "$3")" = "$1" ]; then return; fi
    sleep 0.1
  done
  cat "$3"
  echo "FAILED: expected $1 lines with '$2'"
  exit 1
}

torchrun() { "$python" -m torch.distributed.run --no-python "$@"; }

# Two agents that each take themselves for a host.
two_agents() {
  torchrun --nnodes 2 --node-rank 1 "$@" &
  local second=$! status=0
  torchrun --nnodes 2 --node-rank 0 "$@" || status=$?
  wait "$second" || status=$?
  return "$status"
}

# shellcheck source=tests/support/slurm.sh
source "$(dirname "$0")/../support/slurm.sh"

start_slurm() {
  # Slurm asks for addresses of the families in use, and loopback does not count as one.
  ip link add name one type veth peer name two
  ip addr add 192.0.2.1/24 dev one
  ip link set one up
  configure_slurm localhost localhost
  slurmctld -D >"$work/controller.log" 2>&1 &
  daemons+=($!)
  slurmd -D >"$work/node.log" 2>&1 &
  daemons+=($!)
  timeout 60 srun true || { cat "$work"/*.log && exit 1; }
}

case $launcher in
  torchrun) start=(torchrun --standalone --nproc-per-node 3) ;;
  openmpi) start=(mpirun.openmpi --oversubscribe --bind-to none -n 3) ;;
  mpich) start=(mpirun.mpich -n 3) ;;
  slurm) start_slurm && start=(srun -n 3) ;;
esac

all_done=("lockstep: 3 ranks" "joined 2 of 3, local 2 of 3" "done 0" "done 1" "done 2")
expect succeeds "${all_done[@]}" -- "${start[@]}" "$scenario" sound
expect fails "lockstep: rank 1: the loss is on fire" -- "${start[@]}" "$scenario" throw
[ "$(grep -c 'lockstep: rank 1' "$work/log")" = 1 ]
# Rank 0 runs another program, in four ways.
SCENARIO_ARGUMENT="$scenario sound" expect succeeds "finished 0" "finished 2" -- "${start[@]}" "$scenario" programs
[ "$(grep -c 'joined 0 of 1' "$work/log")" = 4 ]
SCENARIO_ARGUMENT="$scenario sound 2" expect succeeds "finished 0" "finished 2" -- "${start[@]}" "$scenario" programs
[ "$(grep -c 'joined 1 of 2' "$work/log")" = 4 ]
# One rank is pre-empted. The launcher ends the job at the first status of 143, which must not come before all have saved.
"${start[@]}" "$scenario" preempted >"$work/preempted" 2>&1 &
job=$!
wait_for_lines 3 training "$work/preempted"
kill -TERM "$(sed -n 's/.*joined 1 of 3, pid //p' "$work/preempted")"
wait "$job" || true
wait_for_lines 3 saved "$work/preempted"

case $launcher in
  torchrun)
    expect succeeds "${all_done[@]}" "the loss is on fire" -- \
      torchrun --master-port 29400 --nproc-per-node 3 --max-restarts 1 "$scenario" throw-once
    expect succeeds "${all_done[@]}" -- \
      torchrun --rdzv-backend c10d --rdzv-endpoint localhost:29401 --nproc-per-node 3 "$scenario" sound
    # The older launcher adds --local-rank only for a Python script.
    echo "import os, sys; os.execv('$scenario', sys.argv)" >"$work/script.py"
    expect succeeds "${all_done[@]}" -- "$python" -m torch.distributed.launch --nproc-per-node 3 "$work/script.py" sound
    # F3: torchrun's own workers would train on.
    "$python" -m torch.distributed.run --no-python --standalone --nproc-per-node 2 "$scenario" steady >"$work/orphans" 2>&1 &
    agent=$!
    wait_for_lines 2 training "$work/orphans" && kill -KILL "$agent"
    wait_for_lines 2 "caught.*its launcher has died" "$work/orphans"
    # Each rank is in three jobs in turn, so the later ones find the store's key holding a dead address.
    # shellcheck disable=SC2016
    expect succeeds "joined 3 of 4, local 1 of 2" -- two_agents --master-port 29402 --nproc-per-node 2 \
      sh -c '"$0" meet && { [ "$RANK" != 0 ] || sleep 0.5; } && "$0" meet && "$0" meet' "$scenario"
    [ "$(grep -c joined "$work/log")" = 12 ]
    ;;
  openmpi)
    RANK=0 WORLD_SIZE=1 expect fails "WORLD_SIZE is '1'" -- "${start[@]}" "$scenario" sound
    ;;
  mpich)
    # shellcheck disable=SC2016
    expect succeeds "${all_done[@]}" -- "${start[@]}" sh -c '"$0" sound; exit $?' "$scenario"
    expect fails "PMI_ID is" "export WORLD_SIZE" -- mpirun.mpich -pmi-port -n 3 "$scenario" sound
    WORLD_SIZE=3 expect succeeds "${all_done[@]}" -- mpirun.mpich -pmi-port -n 3 "$scenario" sound
    # Hydra by itself would wait for the busy rank.
    LOCKSTEP_TIMEOUT=5 expect fails "LOCKSTEP_TIMEOUT" -- "${start[@]}" "$scenario" busy
    ;;
  slurm)
    expect succeeds -- sbatch --wait -n 3 -o "$work/batch" --wrap "$scenario sound"
    grep "Slurm allocated 3 tasks" "$work/batch"
    expect succeeds "Slurm allocated 3 tasks" "done 0" -- script -qec "srun -n 3 --pty bash --norc" /dev/null \
      <<<"$scenario sound; exit"
    expect succeeds "done 0" "joined 0 of 3" -- script -qec "srun -n 3 --pty $scenario sound" /dev/null
    ;;
esac

if [ $# -gt 0 ]; then
  expect succeeds "3 ranks" -- "$@" --nproc-per-node 3 --save "$work/own"
  expect succeeds "3 ranks" -- "${start[@]}" "$@" --save "$work/launched"
  cmp "$work/own" "$work/launched"
fi
echo passed
