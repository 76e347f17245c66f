#!/bin/bash
# Jobs on several hosts, all played by this machine on loopback, and the torchrun lines that people use.
# Usage: loopback.sh LOCKSTEP_RUN SCENARIO
# shellcheck disable=SC2016,SC2317  # inner shells expand the variables, and run_cases calls the cases
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# shellcheck source=tests/launching/support.sh
source "$(dirname "$0")/support.sh"

# Unlike 127.0.0.1, this never makes host 0 listen on other interfaces.
head=127.0.0.2

# start_host INDEX HOSTS RANKS ARGUMENT...: at $port.
start_host() {
  start "$1" "$run" --nnodes "$2" --node-rank "$1" --nproc-per-node "$3" --master-addr $head --master-port "$port" "${@:4}"
}

unequal_hosts_form_one_job() {
  local port && port=$(free_port)
  local script='echo "$GROUP_RANK of $GROUP_WORLD_SIZE, $ROLE_NAME $ROLE_RANK of $ROLE_WORLD_SIZE"; exec "$0" meet'
  start_host 2 3 2 --role even sh -c "$script" "$scenario"
  start_host 1 3 3 --role odd sh -c "$script" "$scenario"
  start_host 0 3 1 --role even sh -c "$script" "$scenario"
  ends 0 0 "joined 0 of 6, local 0 of 1" "0 of 3, even 0 of 3"
  ends 1 0 "joined 1 of 6, local 0 of 3" "joined 3 of 6, local 2 of 3" "1 of 3, odd 2 of 3"
  ends 2 0 "joined 4 of 6, local 0 of 2" "joined 5 of 6, local 1 of 2" "2 of 3, even 2 of 3"
}

c10d_numbers_the_hosts() {
  local line=("$run" --nnodes 3 --nproc_per_node 2 --rdzv_id 17 --rdzv_backend c10d --rdzv_endpoint "$head:$(free_port)")
  for host in a b c; do start $host "${line[@]}" "$scenario" meet; done
  for host in a b c; do ends $host 0 "local 1 of 2"; done
  [[ $(grep -oh 'joined . of 6' ./*.log | sort -u | wc -l) == 6 ]] || fail "the ranks are not 0 to 5"
}

a_range_of_hosts_starts_at_its_top_or_after_the_last_call() {
  local line=("$run" --nproc-per-node=1 --max-restarts=3 --rdzv-backend=c10d)
  local full=("${line[@]}" --nnodes=1:2 --rdzv-endpoint="$head:$(free_port)" --rdzv-conf last_call_timeout=500)
  start a "${full[@]}" "$scenario" meet
  comes_to_say a "1 host of at most 2; waiting 500 s for more"
  start b "${full[@]}" "$scenario" meet
  ends a 0 "joined 0 of 2" "starts on 2 hosts; no further host joins"
  ends b 0 "joined 1 of 2"
  start c "${line[@]}" --nnodes=1:4 --rdzv-endpoint="$head:$(free_port)" --rdzv-conf=last_call_timeout=0 "$scenario" sound
  ends c 0 "joined 0 of 1" "starts on 1 host" "done 0"
}

is_host_chooses_host_0() {
  local line=("$run" --nnodes 2 --nproc 1 --rdzv-backend c10d --rdzv-endpoint "$head:$(free_port)")
  start b LOCKSTEP_TIMEOUT=0.1 "${line[@]}" --rdzv-conf is_host=0 true
  ends b 1 "could not reach host 0"
  start b "${line[@]}" --rdzv-conf is_host=false "$scenario" meet
  start a "${line[@]}" --rdzv-conf is_host=1,read_timeout=120 "$scenario" meet
  ends a 0 "joined 0 of 2"
  ends b 0 "joined 1 of 2"
}

a_host_that_does_not_belong_is_told_why_and_the_job_goes_on() {
  local port && port=$(free_port)
  start_host 0 3 1 "$scenario" meet
  start_host 1 2 1 true
  ends 1 1 "its --nnodes is 2 and host 0's is 3"
  start_host 1 3 1 --rdzv-id other true
  ends 1 1 "it belongs to another job"
  LOCKSTEP_TOKEN=guess start_host 1 3 1 true
  ends 1 1 "LOCKSTEP_TOKEN is not host 0's"
  local twin=("$run" --nnodes 3 --node-rank 1 --nproc 1 --rdzv-endpoint "$head:$port" "$scenario" meet)
  start a "${twin[@]}"
  start b "${twin[@]}"
  until grep -qs "already has --node-rank 1" a.log b.log; do sleep 0.05 && kill -0 "${started[0]}"; done
  start_host 2 3 1 "$scenario" meet
  ends 0 0 "joined 0 of 3"
  ends 2 0 "joined 2 of 3"
  wait
}

a_missing_host_is_named() {
  local port && port=$(free_port)
  start_host 0 4 1 --rdzv-conf timeout=0.2 true
  ends 0 1 "node ranks 1-3 of 4 did not join at $head port $port"
}

a_host_that_waits_for_host_0_says_so_and_may_be_replaced() {
  local backend line host
  for backend in static c10d; do
    line=("$run" --nnodes 3 --nproc 1 --rdzv-backend "$backend" --rdzv-endpoint "$head:$(free_port)")
    start 0 "${line[@]}" --rdzv-conf is_host=1 "$scenario" meet
    # Once this is turned away, host 0 is known to listen.
    start 1 "${line[@]}" --rdzv-conf is_host=0 --node-rank 1 --rdzv-id other true
    ends 1 1 "another job"
    start 1 LOCKSTEP_TIMEOUT=2 "${line[@]}" --node-rank 1 true
    ends 1 1 "has not started the job within 1 s"
    [[ $(grep -c warning 1.log) == 1 ]] || fail "1 does not warn once"
    for host in 2 1; do start $host "${line[@]}" --node-rank $host --local-addr $head "$scenario" meet; done
    for host in 0 1 2; do ends $host 0 "joined $host of 3"; done
    says 1 "--local-addr is ignored" UCX_NET_DEVICES NCCL_SOCKET_IFNAME
  done
}

a_signal_ends_the_wait_for_hosts() {
  start a sh -c 'echo $$ >pid && exec "$@"' sh "$run" --nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint "$head:$(free_port)" true
  comes_to_say a "waiting 30 s"
  kill -TERM "$(cat pid)"
  ends a 143 "while it waited for the other hosts"
}

# restarts_after SCRIPT: in which a rank fails in the first attempt.
restarts_after() {
  local port && port=$(free_port)
  for host in 0 1 2; do start_host $host 3 1 --max-restarts 1 sh -c "$1" "$scenario"; done
  for host in 0 1 2; do ends $host 0 "restarting the job (1 of 1)" "finished $host 1"; done
}

all_hosts_restart_when_a_rank_fails_before_it_joins() {
  restarts_after '[ $RANK$TORCHELASTIC_RESTART_COUNT != 20 ] && "$0" meet && echo finished $RANK $TORCHELASTIC_RESTART_COUNT'
  says 1 "rank 2 exited with status 1"
}

all_hosts_restart_when_a_rank_fails_after_it_has_left() {
  restarts_after '"$0" meet && [ $RANK$TORCHELASTIC_RESTART_COUNT != 20 ] && echo finished $RANK $TORCHELASTIC_RESTART_COUNT'
  says 1 "host 2 (" ") reports: " "rank 2 exited with status 1"
}

no_host_restarts_unless_all_may() {
  local port && port=$(free_port)
  start_host 0 2 1 --max-restarts 1 "$scenario" meet
  start_host 1 2 1 sh -c 'exit 7'
  ends 1 7
  ends 0 1 "rank 1 exited with status 7"
  never_says 0 restarting
}

a_rank_that_never_joins_is_named_on_the_other_hosts() {
  local port && port=$(free_port)
  start_host 0 3 1 "$scenario" meet
  start_host 1 3 1 "$scenario" meet
  start_host 2 3 1 true
  ends 0 1 "rank 2 exited with status 0 before it joined"
  ends 1 1 "rank 2 exited with status 0 before it joined"
}

a_launcher_that_is_killed_before_its_ranks_join_is_named() {
  local port && port=$(free_port)
  start_host 0 2 1 "$scenario" meet
  start_host 1 2 1 sh -c 'kill -KILL $PPID; sleep 60'
  ends 0 1 "the launcher of host 1 has gone"
}

# two_pods_run RANKS_PER_POD COMMAND...: with the variables of $pod_variables.
two_pods_run() {
  local port pod variables && port=$(free_port)
  for pod in 0 1; do
    read -ra variables <<<"$("$pod_variables" $pod "$port")"
    start $pod "${variables[@]}" "${@:2}"
  done
  ends 0 0 "joined 0 of $((2 * $1)), local 0 of $1"
  ends 1 0 "joined $((2 * $1 - 1)) of $((2 * $1)), local $(($1 - 1)) of $1"
  never_says 0 warning
}

train_job() { echo "PET_NNODES=2 PET_NPROC_PER_NODE=$per_pod PET_NODE_RANK=$1 PET_MASTER_ADDR=$head PET_MASTER_PORT=$2"; }

pytorch_job() {
  echo "$(train_job "$@") RANK=$1 WORLD_SIZE=$((2 * ${per_pod/auto/1})) MASTER_ADDR=$head MASTER_PORT=$2"
}

kubeflow_pods_form_one_job() {
  local pod_variables per_pod
  for pod_variables in train_job pytorch_job; do
    per_pod=2
    two_pods_run 2 "$run" "$scenario" meet
    two_pods_run 2 "$scenario" meet
    two_pods_run 2 "$scenario" meet 3 threads
    per_pod=auto
    two_pods_run 3 "$run" --nproc-per-node 3 "$scenario" meet
    two_pods_run 3 "$scenario" meet 3
    two_pods_run 1 "$scenario" meet
  done
}

elastic_kubeflow_pods_form_one_job_however_each_starts_its_ranks() {
  local pod=(PET_NNODES=2:3 PET_RDZV_BACKEND=c10d "PET_RDZV_ENDPOINT=$head:$(free_port)" PET_RDZV_ID=mnist
    PET_RDZV_CONF=last_call_timeout=500 PET_MAX_RESTARTS=100 PET_NPROC_PER_NODE=auto PET_STANDALONE=)
  start a "${pod[@]}" "$scenario" meet
  start b "${pod[@]}" "$scenario" meet 2
  start c "${pod[@]}" "$run" --nproc 3 "$scenario" meet
  ends a 0 "of 6, local 0 of 1"
  ends b 0 "of 6, local 1 of 2"
  ends c 0 "of 6, local 2 of 3"
}

a_program_that_a_pod_starts_runs_alone() {
  start a PET_NNODES=1 PET_NPROC_PER_NODE=2 "SCENARIO_ARGUMENT=$scenario sound" "$scenario" programs
  ends a 0 "joined 1 of 2" "joined 0 of 1" "finished 1"
  never_says a warning
}

a_job_smaller_than_its_environment_says_so() {
  start a PET_NNODES=2 PET_NODE_RANK=1 "$run" --standalone --nproc 2 "$scenario" meet
  start b 'SM_HOSTS=["algo-1","algo-2"]' SM_CURRENT_HOST=algo-2 "$run" --nnodes 1 --nproc 1 true
  start c SLURM_STEP_NUM_TASKS=2 SLURM_STEP_NUM_NODES=2 "$run" --nproc 2 --rdzv-backend c10d --rdzv-endpoint $head "$scenario" meet
  start d AWS_BATCH_JOB_NUM_NODES=4 "$scenario" meet 2 threads
  start e SLURM_JOB_NUM_NODES=3 "$scenario" meet 2
  printf 'n1\nn1\r\n \nn2\nn1\n' >nodes
  start f PBS_NODEFILE=nodes "$scenario" meet
  start g SLURM_JOB_NUM_NODES=3 SCENARIO_QUIET=1 "$scenario" sound
  ends a 0 "warning: PET_NNODES is 2, but this job has 2 ranks on 1 host"
  ends b 0 "warning: SM_HOSTS is"
  ends c 0 "warning: SLURM_STEP_NUM_NODES is 2"
  ends d 0 "warning: AWS_BATCH_JOB_NUM_NODES is 4"
  ends e 0 "warning: SLURM_JOB_NUM_NODES is 3"
  ends f 0 "warning: PBS_NODEFILE lists 2 hosts"
  ends g 0 "warning: SLURM_JOB_NUM_NODES is 3"
  never_says g "shared memory"
  for host in a b c d e f g; do [[ $(grep -c warning $host.log) == 1 ]] || fail "$host does not warn once"; done
}

lsf_hosts_are_counted() {
  start a "LSB_MCPU_HOSTS=n1 4 n2 8 n1 2 " "$scenario" meet
  start b "LSB_MCPU_HOSTS=n1 4 " "$scenario" meet
  start c "LSB_MCPU_HOSTS=batch1 1 n1 42" CSM_ALLOCATION_ID=7 "$scenario" meet
  ends a 0 "warning: LSB_MCPU_HOSTS lists 2 hosts"
  for host in b c; do ends $host 0 && never_says $host warning; done
}

a_host_that_was_not_given_nnodes_says_so() {
  # Reserved for examples. It is only compared with this host's addresses, and never called.
  local elsewhere=203.0.113.1 line=("$run" --nproc 1 --rdzv-backend c10d)
  start a "${line[@]}" --rdzv-endpoint $head:29500 --node-rank 1 "$scenario" meet
  start b "${line[@]}" --rdzv-endpoint $elsewhere:29500 true
  start c PET_NODE_RANK=1 "$run" --nproc 1 "$scenario" meet
  start d PET_NODE_RANK=1 "$scenario" meet
  start e PET_NODE_RANK=1 "${line[@]}" --standalone --rdzv-endpoint $elsewhere --node-rank 1 true
  start f "$run" --nproc 1 true --nnodes=2
  ends f 0 "warning: --nnodes comes after the program"
  ends a 0 "warning: --node-rank is 1, but this job has 1 rank on 1 host"
  ends b 0 "warning: the endpoint, $elsewhere, is not this host"
  for host in c d; do ends $host 0 "warning: PET_NODE_RANK is 1"; done
  for host in a b c d; do [[ $(grep -c warning $host.log) == 1 ]] || fail "$host does not warn once"; done
  ends e 0
  never_says e warning
}

a_script_below_pals_may_start_ranks_by_hand() {
  local port rank local_size && port=$(free_port)
  for local_size in "" 2; do
    for rank in 0 1; do
      start $rank PALS_RANKID=0 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=1 "PALS_APID=$port" RANK=$rank WORLD_SIZE=2 \
        "LOCAL_WORLD_SIZE=$local_size" MASTER_ADDR=$head "MASTER_PORT=$port" "$scenario" sound
    done
    for rank in 0 1; do ends $rank 0 "joined $rank of 2, local $rank of 2" "done $rank"; done
  done
}

launchers_that_give_no_size_are_refused_until_they_are_given_one() {
  local port rank && port=$(free_port)
  start a PMIX_RANK=1 PRTE_LAUNCHED=1 "$scenario" meet
  start b PMIX_RANK=0 PRTE_LAUNCHED=1 "$scenario" meet
  ends a 1 "PMIX_RANK is '1'" "export WORLD_SIZE"
  ends b 0 "warning: PMIX_RANK is set" "export WORLD_SIZE"
  for rank in 0 1; do
    start $rank WORLD_SIZE=2 PALS_RANKID=$rank PALS_LOCAL_RANKID=$rank PALS_LOCAL_SIZE=2 "PALS_APID=$port" "$scenario" sound
  done
  ends 0 0 "joined 0 of 2" "done 0"
  ends 1 0 "joined 1 of 2, local 1 of 2" "done 1"
}

torchrun_lines_for_one_host_work() {
  local flags line
  while read -r line; do
    read -ra flags <<<"$line"
    start a "$run" "${flags[@]}" "$scenario" meet
    ends a 0 "joined 1 of 2"
    never_says a warning
    never_says a ignored
  done <<'END'
--standalone --nnodes=1 --nproc_per_node=2
--standalone --nnodes=1:4 --nproc-per-node 2
--rdzv-backend=c10d --rdzv-endpoint=localhost:0 --nnodes=1 --nproc-per-node=2
--nnodes=1 --nproc_per_node=2 --rdzv_id=100 --rdzv_backend=c10d --rdzv_endpoint=localhost:29400
--nproc 2 --max_restarts 3 --monitor-interval 5 --start_method=spawn --no-python --local_addr 127.0.0.1
--role first: --tee 3 --log-dir logs --nnodes 1 --nproc-per-node=2
--nproc_per_node=2 --rdzv-conf timeout=7200 --master_port=0 --use_env -m
--nproc_per_node=2 --signals-to-handle SIGTERM,SIGUSR1 --numa-binding node --
END
}

output_goes_to_files_as_under_torchrun() {
  local talk=(sh -c 'echo out$RANK; echo err$RANK >&2; [ $RANK$TORCHELASTIC_RESTART_COUNT != 00 ] || [ -z "$FAILS" ]')
  start a "$run" --nproc 3 --rdzv-id job --log-dir logs/a --tee 0:1,2:3 -r 1:3,0:2 --role gpu01: "${talk[@]}"
  start b "$run" --nproc 2 --log_dir=logs/b -t3 --local-ranks-filter 1 --tag all "${talk[@]}"
  start c "TMPDIR=$PWD" FAILS=1 PET_REDIRECTS=3 "$run" --nproc 1 --max-restarts 1 "${talk[@]}"
  start d "$run" --nproc 2 --local_ranks_filter=0 "${talk[@]}"
  start e sh -c 'ulimit -f 1; "$@" >/dev/null' sh "$run" --nproc 1 --log-dir logs/e --tee 1 seq 9999
  for host in a b d; do ends $host 0; done
  [[ $(LC_ALL=C sort a.log | xargs) == "[gpu01:0]:out0 [gpu01:2]:err2 [gpu01:2]:out2" ]] || fail "a shows other lines"
  [[ $(cat logs/a/job_*/attempt_0/{0,1,2}/std{out,err}.log | xargs) == "out0 err0 out1 err1 out2 err2" ]] || fail "a's files"
  [[ $(LC_ALL=C sort b.log | xargs) == "[rank 1] err1 [rank 1] out1" ]] || fail "b shows other lines"
  [[ $(cat logs/b/*/attempt_0/0/stdout.log) == out0 ]] || fail "b's files"
  ends c 0 "logs are in $PWD/lockstep_" "rank 0 exited with status 1"
  [[ $(cat lockstep_*/attempt_{0,1}/0/stderr.log | xargs) == "err0 err0" ]] || fail "c's files"
  [[ $(LC_ALL=C sort d.log | xargs) == "[rank 0] err0 out0" ]] || fail "d shows other lines"
  ends e 1 "cannot write the ranks' output to a log file"
}

run_cases unequal_hosts_form_one_job c10d_numbers_the_hosts a_range_of_hosts_starts_at_its_top_or_after_the_last_call \
  is_host_chooses_host_0 a_host_that_does_not_belong_is_told_why_and_the_job_goes_on a_missing_host_is_named \
  a_signal_ends_the_wait_for_hosts all_hosts_restart_when_a_rank_fails_before_it_joins \
  all_hosts_restart_when_a_rank_fails_after_it_has_left no_host_restarts_unless_all_may \
  a_rank_that_never_joins_is_named_on_the_other_hosts a_launcher_that_is_killed_before_its_ranks_join_is_named \
  kubeflow_pods_form_one_job elastic_kubeflow_pods_form_one_job_however_each_starts_its_ranks \
  a_program_that_a_pod_starts_runs_alone a_job_smaller_than_its_environment_says_so \
  launchers_that_give_no_size_are_refused_until_they_are_given_one torchrun_lines_for_one_host_work \
  output_goes_to_files_as_under_torchrun a_host_that_waits_for_host_0_says_so_and_may_be_replaced lsf_hosts_are_counted \
  a_host_that_was_not_given_nnodes_says_so a_script_below_pals_may_start_ranks_by_hand
