#!/bin/bash
# A program of several processes that never asks for a report leaves a true one under LOCKSTEP_REPORT, however it ends.
# The cases mostly wait, so they run side by side.
set -euo pipefail
planted=$(realpath "$1")
barrier_line=$(grep -n 'world.barrier' "$(dirname "$0")/planted.cpp" | cut -d: -f1)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
export LOCKSTEP_REPORT=new/folder
report=$LOCKSTEP_REPORT/report.json

has() { grep -qs -- "$1" "${2:-$report}"; }

await() {
  for _ in {1..1200}; do
    has "$@" && return
    sleep 0.05
  done
  return 1
}

process_of() { await "^rank $1 is" output && sed -n "s/^rank $1 is process //p" output; }

start() {
  "$planted" "$1" 3 12 >output &
  started+=($!)
}

# As another launcher does, which knows nothing of the report.
start_by_hand() {
  local rank port=$((20000 + BASHPID % 10000))
  while grep -qs ":$(printf %04X "$port") " /proc/net/tcp{,6}; do port=$((20000 + RANDOM % 10000)); done
  for rank in 0 1 2; do
    RANK=$rank WORLD_SIZE=3 LOCAL_RANK=$rank LOCAL_WORLD_SIZE=3 MASTER_ADDR=127.0.0.1 MASTER_PORT=$port \
      "$planted" "$1" 3 "${2:-12}" >>output &
    started+=($!)
  done
}

await_steps() { await '"state": "running", .*"steps": 12, "timed_steps": [1-9]'; }

# ends_as STATE CAUSE: once all has exited. The figures are still there, and the page no longer reloads.
ends_as() {
  wait "${started[0]}" || true
  started=("${started[@]:1}")
  has "\"state\": \"$1\", .*\"cause\": $2"
  has '"steps": 12, '
  has "<b>$1</b>" "$LOCKSTEP_REPORT/report.html"
  if has refresh "$LOCKSTEP_REPORT/report.html"; then return 1; fi
  [[ $(cd "$LOCKSTEP_REPORT" && shopt -s dotglob && echo *) == 'report.html report.json trace.json' ]]
}

finishes() {
  start healthy
  ends_as finished null
  has '{"rank": 2, .*"weight_per_step": 2[12]\.00'
  has 'rank 2 on ' "$LOCKSTEP_REPORT/trace.json"
  # This run ends before it has a job, and the last one's report must not pass for its own.
  if "$planted" never-starts 2; then return 1; fi
  has '"state": "failed", .*"steps": 0, '
}

hangs_and_is_interrupted() {
  start hangs
  await "\"call\": \"barrier\", \"file\": \"[^\"]*planted.cpp\", \"line\": $barrier_line, .*\"ranks\": \[0, 1\], \"waiting_for\": \[2\]"
  has '"state": "running"'
  kill -INT "${started[0]}"
  ends_as stopped '"stopped by signal 2'
  has "<td>ranks 0-1<td>rank 2<td>.*planted.cpp:$barrier_line" "$LOCKSTEP_REPORT/report.html"
}

# falls_silent_and_is_killed RANK
falls_silent_and_is_killed() {
  start hangs
  await_steps
  kill -STOP "$(process_of "$1")"
  await "\"silent_ranks\": \[$1\]"
  has '"state": "running"'
  kill -KILL "$(process_of "$1")"
  ends_as failed "\"rank $1.* was killed by signal 9"
}

# is_terminated KIND
is_terminated() {
  start "$1"
  await_steps
  for rank in 0 1 2; do process_of "$rank" >/dev/null; done
  kill -TERM "${started[0]}"
  ends_as stopped '"stopped by signal 15'
}

stops_without_our_launcher() {
  start_by_hand stops
  kill -TERM "$(process_of 2)"
  ends_as stopped '"stopped in good order'
}

# The process still dies of the signal.
is_terminated_without_a_launcher() {
  local status=0
  "$planted" loader-starved 1 1000000 >output &
  started+=($!)
  await '"state": "running", .*"timed_steps": [1-9]'
  kill -TERM "${started[0]}"
  wait "${started[0]}" || status=$?
  started=()
  ((status == 143))
  has '"state": "stopped", .*"cause": "stopped by signal 15.*"timed_steps": [1-9]'
}

returns_a_status_without_our_launcher() {
  start_by_hand returns-3
  ends_as failed '"rank 2 ended with status 3'
}

loses_rank_0_without_our_launcher() {
  start_by_hand hangs
  await_steps
  kill -KILL "$(process_of 0)"
  # Rank 2 is stuck in the program's own code, and writes too.
  await '"state": "failed", .*"cause": "rank 0: died.*"steps": 12, '
}

# The others give rank 0 up. When it wakes it finds them gone, which is not why the job failed.
keeps_the_cause_when_rank_0_wakes() {
  LOCKSTEP_TIMEOUT=3 start_by_hand loader-starved 1000000
  await '"state": "running", .*"timed_steps": [1-9]'
  kill -STOP "${started[0]}"
  wait "${started[@]:1}" || true
  started=("${started[0]}")
  kill -CONT "${started[0]}"
  wait "${started[0]}" || true
  started=()
  has '"state": "failed", .*"cause": "rank 0: has not answered'
}

run_case() {
  mkdir "$scratch/$*" && cd "$scratch/$*"
  started=()
  trap 'kill -KILL "${started[@]}" 2>/dev/null || true' EXIT
  exec 2>log
  set -x
  "$@"
}

cases=(finishes hangs_and_is_interrupted 'falls_silent_and_is_killed 0' 'falls_silent_and_is_killed 2'
  'is_terminated hangs' 'is_terminated stops' stops_without_our_launcher returns_a_status_without_our_launcher
  is_terminated_without_a_launcher loses_rank_0_without_our_launcher keeps_the_cause_when_rank_0_wakes)
runners=()
for each in "${cases[@]}"; do
  # shellcheck disable=SC2086  # a case and its argument
  run_case $each &
  runners+=($!)
done
status=0
for at in "${!cases[@]}"; do
  wait "${runners[at]}" && continue
  status=1
  echo "failed: ${cases[at]}"
  tail -n 12 "$scratch/${cases[at]}/log"
  head -c 1500 "$scratch/${cases[at]}/$report" || true
done
((status == 0))
