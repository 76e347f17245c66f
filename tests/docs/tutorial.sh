#!/usr/bin/env bash
# tutorial.sh LOCKSTEP_RUN TUTORIAL [hosts]: every stage prints the losses that docs/tutorial.md shows for one rank, on
# several ranks and across a resume too. With `hosts`, so do two hosts that this machine plays on loopback.
set -euo pipefail
run=$(realpath "$1") tutorial=$(realpath "$2")
page=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../docs/tutorial.md")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
export LOCKSTEP_TIMEOUT=60

grep -m 3 '^epoch ' "$page" >expected

# The last digit may round the other way.
is_as_shown() {
  paste - expected |
    awk '{ print } NF != 8 || $2 != $6 || $4 !~ /^[0-9.]+$/ || ($4 - $8) ^ 2 > 2e-8 { wrong = 1 } END { exit wrong }'
}

on() { "$run" --standalone --nproc-per-node "$1" "$tutorial" "${@:2}"; }

"$tutorial" alone | is_as_shown
"$tutorial" parallel | is_as_shown
on 3 parallel | is_as_shown
on 2 overlapped | is_as_shown
{ on 2 resumable 2 && on 3 resumable 3; } | is_as_shown
[[ ${3:-} == hosts ]] || exit 0

rm -r tutorial-state
port=$("$run" --standalone --nproc-per-node 1 printenv MASTER_PORT)
host() { "$run" --nnodes 2 --node-rank "$1" --master-addr 127.0.0.2 --master-port "$port" --nproc-per-node 2 "$tutorial" resumable; }
host 1 &
host 0 | is_as_shown
wait $!
