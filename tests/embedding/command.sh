#!/bin/sh
# Runs the embedding trainer as a user would. Its arguments are the program and lockstep-run.
# shellcheck source=tests/embedding/support.sh
. "$(dirname "$0")/support.sh"
launcher=$2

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

# A run that diverges leaves its last finite checkpoint, and no weights.
set -- --generate 20,30,500 --optimizer sgd --checkpoint "$folder/wild"
refuses 'diverged' "$@" --lr 1000 --checkpoint-every 1 --save "$folder/lost"
[ ! -e "$folder/lost" ] || fail "it saved the weights of a run that diverged"
refuses 'diverged' "$@" --lr 1000 --json
grep -q 'resumed from' "$folder/said" || fail "no finite checkpoint stayed: $(cat "$folder/said")"

# Ranks with different inputs. Each puts its number in place of the @ in its arguments.
differs() {
  expected=$1
  shift
  # shellcheck disable=SC2016  # for the inner shell
  if "$launcher" --nproc-per-node 3 bash -c 'exec "${@//@/$RANK}"' - "$program" --device cpu "$@" >/dev/null 2>"$folder/said"; then
    fail "accepted $*"
  fi
  grep -F -- "$expected" "$folder/said" | grep -q 'rank 2' || fail "$* gave: $(cat "$folder/said")"
}
printf '1,1,5\n1,2,3\n2,1,1\n' | tee "$folder/copy-0" >"$folder/copy-1"
printf '2,1,1\n1,2,3\n1,1,5\n' >"$folder/copy-2"
differs 'training ratings, in its order' --data "$folder/copy-@"
for seed in 0 2; do train --generate 5,5,50 --nproc-per-node 1 --max-steps 0 --seed "$seed" --save "$folder/start-$seed"; done
cp "$folder/start-0" "$folder/start-1"
differs 'u_weight.weight of --init' --generate 5,5,50 --init "$folder/start-@"

# SIGTERM saves at the next step, and the resumed run ends as an undisturbed one does.
for tables in sharded replicated; do
  set -- --generate 20,30,5000 --nproc-per-node 2 --tables "$tables" --epochs 100000
  rm -f "$folder/stopped"
  "$program" --device cpu --json "$@" --checkpoint "$folder/$tables" >"$folder/stopped" 2>"$folder/said" &
  until [ -s "$folder/stopped" ] || ! kill -0 $!; do sleep 0.02; done
  kill -TERM $!
  status=0
  wait $! || status=$?
  mv "$folder/stopped" "$folder/lines"
  steps=$(figure steps)
  holds "$status == 143"
  grep -q "stopped by SIGTERM: saved step $steps in" "$folder/said" || fail "SIGTERM gave: $(cat "$folder/said")"
  train "$@" --max-steps $((steps + 9)) --checkpoint "$folder/$tables" --save "$folder/resumed"
  grep -q "after step $steps," "$folder/said" || fail "it did not resume: $(cat "$folder/said")"
  train "$@" --max-steps $((steps + 9)) --save "$folder/undisturbed"
  cmp "$folder/resumed" "$folder/undisturbed"
done
