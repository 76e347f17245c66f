#!/bin/sh
# Runs the embedding trainer as a user would. Its argument is the program.
set -eu
program=$1
folder=$(mktemp -d)
trap 'rm -rf "$folder"' EXIT

fail() {
  echo "$*" >&2
  exit 1
}

train() { "$program" --device cpu --json "$@" 2>"$folder/said" >"$folder/lines" || fail "$(cat "$folder/said")"; }
figure() { tail -n 1 "$folder/lines" | sed "s/.*\"$1\":\([^,}]*\).*/\1/"; }
holds() { awk "BEGIN { exit !($1) }" || fail "expected $1"; }

refuses() {
  expected=$1
  shift
  if "$program" --device cpu --nproc-per-node 2 "$@" >/dev/null 2>"$folder/said"; then fail "accepted $*"; fi
  grep -qF -- "$expected" "$folder/said" || fail "$* gave: $(cat "$folder/said")"
}

# It learns the planted structure: the ratings' variance is about 0.65, and the noise's 0.09.
set -- --generate 100,80,20000 --factors 16 --lr 0.03
train "$@" --nproc-per-node 1 --save "$folder/weights"
alone=$(figure valid_loss)
holds "$alone < 0.15 && $(figure valid_samples) == 4000 && $(figure steps) == 750"
grep -q 'user 0 may like item' "$folder/said" || fail "no recommendations"

train "$@" --nproc-per-node 2 --max-steps 300 --checkpoint "$folder/state"
train "$@" --nproc-per-node 3 --tables replicated --checkpoint "$folder/state"
holds "($(figure valid_loss) - $alone) ^ 2 < 1e-8 && $(wc -l <"$folder/lines") == 2"

train "$@" --nproc-per-node 3 --init "$folder/weights" --optimizer sgd --max-steps 0
holds "($(figure valid_loss) - $alone) ^ 2 < 1e-12"

printf 'Rating;Item;User\n4,5;a;x\n3;b;x\n1,5;a;y\n' >"$folder/few.csv"
train --data "$folder/few.csv" --nproc-per-node 5 --sparse
holds "$(figure users) == 2 && $(figure items) == 2 && $(figure ratings) == 3 && $(figure mean_rating) == 3"

echo 'five;b;y' >>"$folder/few.csv"
refuses 'line 5 has the rating "five"' --data "$folder/few.csv"
refuses 'USERS,ITEMS,RATINGS' --generate 10,0,5
refuses 'u_weight.weight' --generate 99,80,100 --factors 16 --init "$folder/weights"
refuses 'training diverged; lower --lr' --generate 20,30,500 --optimizer sgd --lr 1000

set -- --checkpoint "$folder/small" --no-shuffle
train "$@" --generate 20,30,500 --nproc-per-node 1 --max-steps 3
refuses 'a user count of 20, and this run has 30' "$@" --generate 30,20,500
refuses '--seed 0, and this run has 1' "$@" --generate 20,30,500 --seed 1
refuses '--batch-size 64, and this run has 256' "$@" --generate 20,30,500 --batch-size 256

set -- --checkpoint "$folder/ordered" --data "$folder/rows" --optimizer sgd
printf '1,1,5\n1,2,3\n2,1,1\n' >"$folder/rows"
train "$@" --nproc-per-node 1 --max-steps 1
train "$@" --nproc-per-node 1 --max-steps 2 --batch-size 2
printf '2,1,1\n1,2,3\n1,1,5\n' >"$folder/rows"
refuses 'other training ratings' "$@"
