# shellcheck shell=bash disable=SC2034,SC2154
# For scripts that take lockstep-run and the scenario, and have made `$work`. A case is a function, in which `start`
# runs each host's command.

run=$(realpath "$1")
scenario=$(realpath "$2")
# Far beyond `patience`, so a job that ends in time has not merely timed out.
export LOCKSTEP_TIMEOUT=600
patience=60

fail() {
  echo "FAILED: $*"
  tail -n 40 ./*.log
  exit 1
}

declare -A started

# start HOST [NAME=VALUE...] COMMAND...: in the background, with its output in HOST.log.
start() {
  timeout -k 1 "$patience" env "${@:2}" >"$1.log" 2>&1 &
  started[$1]=$!
}

says() {
  local text
  for text in "${@:2}"; do grep -qF -- "$text" "$1.log" || fail "$1 does not say '$text'"; done
}

never_says() { if grep -qF -- "$2" "$1.log"; then fail "$1 says '$2'"; fi; }

# ends HOST STATUS [TEXT...]
ends() {
  local status=0
  wait "${started[$1]}" || status=$?
  ((status == $2)) || fail "$1 ended with $status, not $2"
  says "$1" "${@:3}"
}

comes_to_say() {
  for _ in $(seq $((patience * 20))); do
    if grep -qsF -- "$2" "$1.log"; then return; fi
    sleep 0.05
  done
  fail "$1 does not say '$2'"
}

# One that the kernel has just found free.
free_port() { "$run" --standalone --nproc-per-node 1 printenv MASTER_PORT; }

# run_cases CASE...: side by side, each in a folder of its own.
run_cases() {
  local name status=0
  declare -A running
  for name; do
    mkdir "$work/$name"
    (cd "$work/$name" && "$name") >"$work/$name.out" 2>&1 &
    running[$name]=$!
  done
  for name; do
    if wait "${running[$name]}"; then echo "passed: $name"; else echo "$name:" && cat "$work/$name.out" && status=1; fi
  done
  return "$status"
}
