#!/bin/bash
# How hosts find each other, on two network namespaces. Usage: networks.sh LOCKSTEP_RUN SCENARIO
# shellcheck disable=SC2317  # run_cases calls the cases
set -euo pipefail
# shellcheck source=tests/support/two_hosts.sh
source "$(dirname "$0")/../support/two_hosts.sh"
# shellcheck source=tests/launching/support.sh
source "$(dirname "$0")/support.sh"

first=192.0.2.1
second=192.0.2.2
# `start` takes a program, and not a function.
there=(nsenter -t "$other" -n -u)

both_join() {
  ends 0 0 "joined 0 of 4, local 0 of 2" "joined 1 of 4"
  ends 1 0 "joined 3 of 4, local 1 of 2"
}

# launchers_meet PORT FLAG...: with these flags for host 0, and its real address for host 1.
launchers_meet() {
  local line=("$run" --nnodes 2 --nproc-per-node 2 --master-port "$1")
  start 0 "${line[@]}" "${@:2}" "$scenario" meet
  start 1 "${there[@]}" "${line[@]}" --node-rank 1 --master-addr $first "$scenario" meet
  both_join
}

# ranks_meet PORT ADDRESS: the same by hand.
ranks_meet() {
  local rank line=(WORLD_SIZE=4 LOCAL_WORLD_SIZE=2 "MASTER_PORT=$1")
  for rank in 0 1; do
    start $rank "${line[@]}" RANK=$rank LOCAL_RANK=$rank "MASTER_ADDR=$2" "$scenario" meet
    start $((rank + 2)) "${line[@]}" RANK=$((rank + 2)) LOCAL_RANK=$rank MASTER_ADDR=$first "${there[@]}" "$scenario" meet
  done
  for rank in 0 1 2 3; do ends $rank 0 "joined $rank of 4"; done
}

host_0_may_say_localhost() {
  launchers_meet 20001 --master-addr localhost
  ranks_meet 20001 localhost
  start 0 LOCKSTEP_TIMEOUT=0.1 RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost MASTER_PORT=20001 "$scenario" meet
  ends 0 1 "set LOCAL_WORLD_SIZE"
}

host_0_may_give_no_address() {
  launchers_meet 20002
  says 0 "now listens there on every interface"
}

# Host 0 sees only that the address is not its own, and that it does not lead back.
the_master_address_may_be_forwarded() {
  launchers_meet 20003 --master-addr $second
  says 0 "$second is not an address of this host"
  ranks_meet 20003 $second
  says 0 "$second is not an address of this host"
}

c10d_makes_the_endpoint_host_0() {
  local line=("$run" --nnodes 2 --nproc_per_node 2 --rdzv_id 5 --rdzv_backend c10d --rdzv_endpoint "$second" "$scenario" meet)
  start 1 "${line[@]}"
  start 0 "${there[@]}" "${line[@]}"
  both_join
}

sagemaker_hosts_form_one_job() {
  local hosts="SM_HOSTS=[\"$first\", \"$second\"]"
  start 0 "$hosts" SM_CURRENT_HOST=$first "$run" --nproc-per-node 2 "$scenario" meet
  start 1 "$hosts" SM_CURRENT_HOST=$second "${there[@]}" "$run" --nproc-per-node 2 "$scenario" meet
  both_join
  start 0 "$hosts" SM_CURRENT_HOST=$first "$scenario" meet 2
  start 1 "$hosts" SM_CURRENT_HOST=$second "${there[@]}" "$scenario" meet 2
  both_join
  start 0 "$hosts" SM_CURRENT_HOST=$first "$scenario" meet
  start 1 "$hosts" SM_CURRENT_HOST=$second "${there[@]}" "$scenario" meet
  ends 0 0 "joined 0 of 2"
  ends 1 0 "joined 1 of 2"
}

slurm_tasks_are_told_what_to_export_when_task_0_is_not_on_the_first_node() {
  local step=(SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 "SLURM_STEP_TASKS_PER_NODE=1(x2)" SLURM_JOB_ID=7 SLURM_STEP_ID=0
    "SLURM_STEP_NODELIST=192.0.2.[1-2]" MASTER_PORT=20004)
  start_tasks() {
    start 0 "${step[@]}" "$@" SLURM_PROCID=0 SLURM_NODEID=1 "${there[@]}" "$scenario" meet
    start 1 "${step[@]}" "$@" SLURM_PROCID=1 SLURM_NODEID=0 "$scenario" meet
  }
  start_tasks
  ends 0 1 "task 0 is not on $first" "export MASTER_ADDR with the name of its node, second"
  ends 1 1 "task 0 is not on $first"
  start_tasks MASTER_ADDR=$second
  ends 0 0 "joined 0 of 2"
  ends 1 0 "joined 1 of 2"
}

# Open MPI gives its own environment only to the ranks on its own host.
mpirun_without_x_is_told_to_pass_the_master_address() {
  start 0 LOCKSTEP_TIMEOUT=0.2 MASTER_ADDR=$first MASTER_PORT=20005 OMPI_COMM_WORLD_{RANK=0,SIZE=2,LOCAL_RANK=0,LOCAL_SIZE=1} \
    "$scenario" meet
  ends 0 1 "rank 1 of 2 did not join" "only with -x"
}

run_cases host_0_may_say_localhost host_0_may_give_no_address the_master_address_may_be_forwarded \
  c10d_makes_the_endpoint_host_0 sagemaker_hosts_form_one_job \
  slurm_tasks_are_told_what_to_export_when_task_0_is_not_on_the_first_node \
  mpirun_without_x_is_told_to_pass_the_master_address
