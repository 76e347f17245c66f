#!/bin/sh
# reuse.sh PROGRAM STORED: trained weights meet other files, and recommend. STORED holds the release's files.
# shellcheck source=tests/embedding/support.sh
. "$(dirname "$0")/support.sh"
stored=$(realpath "$2")
program=$(realpath "$program")
cd "$folder"

# 30 users have each rated 18 of 24 items. The higher an item's number, the better everyone likes it.
awk 'BEGIN { for (u = 0; u < 30; ++u) for (i = 0; i < 24; ++i) if ((u + i) % 4)
  printf "user %d,é%d,%.2f\n", u, i, 1 + i / 8 + u % 5 / 4 }' >ratings
sort -t, -k3 ratings >sorted

fit() { train --data ratings --factors 2 --lr 0.1 --nproc-per-node 1 "$@"; }
score() { train --factors 2 --epochs 0 --nproc-per-node 1 "$@"; }
has_loss() { holds "($(figure valid_loss) - $1) ^ 2 < 1e-10"; }

fit --y-range 0,5.5 --weight-decay 0.1 --save weights
trained=$(figure valid_loss)
held_out=$(figure valid_samples)
holds "$trained < 0.05 && $held_out > 80 && $held_out < 136"

rows_follow_their_ids_into_another_order() {
  for way in '1 sharded' '3 sharded' '2 replicated'; do
    score --data sorted --init weights --sparse --nproc-per-node "${way% *}" --tables "${way#* }"
    has_loss "$trained"
    said 'users: 30 matched, 0 new, 0 gone; items: 24 matched, 0 new, 0 gone'
  done
}

a_later_file_keeps_known_rows_and_starts_new_ones() {
  { printf 'newcomer,é3,2\nnewcomer,novelty,4\nother,é3,1\n' && grep -v '^user 7,' sorted; } >later
  score --data later --init weights --nproc-per-node 2 --save later-weights --recommend newcomer --top 1
  said 'users: 29 matched, 2 new, 1 gone; items: 24 matched, 1 new, 0 gone'
  for file in weights later-weights; do
    score --data ratings --init "$file" --recommend 'user 4'
    tail -n 1 lines >"$file.picks"
  done
  said 'users: 29 matched, 1 new, 2 gone'
  cmp weights.picks later-weights.picks

  # With no id in common, every row is the one that the seed gives.
  printf 'a,b,1\nc,b,2\n' >strangers
  score --data strangers --init weights --save started
  score --data strangers --y-range 0,5.5 --save fresh
  cmp started fresh
}

a_file_without_ids_goes_by_position_and_so_does_what_comes_of_it() {
  score --generate 30,24,100 --save bare
  fit --init bare --max-steps 2 --checkpoint by-position --save named
  said 'has no ids, so rows and held-out ratings go by position'
  holds "$(figure valid_samples) == 108 && $held_out != 108"
  fit --checkpoint by-position
  said 'holds out ratings by position'
  holds "$(figure valid_samples) == 108"
  score --data ratings --init named
  said 'were held out by position'
  holds "$(figure valid_samples) == 108"
  refuses 'to give it ids' --data strangers --factors 2 --init bare
}

the_release_checkpoint_has_no_range_and_goes_by_position() {
  set -- --generate 8,6,200 --factors 2 --batch-size 16 --seed 3 --max-steps 0 --checkpoint "$stored/embedding"
  train "$@" --nproc-per-node 1
  said 'holds out ratings by position'
  refuses 'saved with no --y-range, and this run has --y-range 0,5.5' "$@" --y-range 0,5.5
}

weights_are_never_silently_used_with_another_range() {
  score --data ratings --init weights
  said 'took its --y-range 0,5.5'
  refuses 'trained with --y-range 0,5.5, and this run has --y-range 0,6' --data ratings --factors 2 --init weights --y-range 0,6
  score --data ratings --init named --y-range 0,6
  said 'records no --y-range'

  fit --y-range 0,5.5 --weight-decay 0.1 --checkpoint ranged --max-steps 5
  refuses 'saved with --y-range 0,5.5, and this run has --y-range 0,6' --data ratings --factors 2 --checkpoint ranged --y-range 0,6
  fit --weight-decay 0.1 --checkpoint ranged --save resumed
  said 'took --y-range 0,5.5 from the checkpoint'
  cmp resumed weights
}

ratings_outside_the_range_are_refused() {
  refuses 'the ratings run from 1 to 4.88, outside --y-range 2,5; widen it' --data ratings --y-range 2,5
  echo 'user 1,é1,10' >tens
  refuses 'outside --y-range 0,5.5 of the starting weights' --data tens --factors 2 --init weights
}

weights_that_do_not_suit_the_run_name_the_fix() {
  refuses 'pass --factors 2' --data ratings --init weights
  refuses 'name that or a later one with --data' --factors 2 --init weights
  score --data ratings --init weights --seed 1
  said 'so valid_loss is too good; pass --seed 0'
  LC_ALL=C sed 's/user 11/user 10/' weights >twice
  refuses 'has two rows for the id "user 10"' --data ratings --factors 2 --init twice
  LC_ALL=C sed 's/user 11\x00/user 11-/' weights >fewer
  refuses '"user_ids" must be a U8 tensor of 30 ids' --data ratings --factors 2 --init fewer
}

sgd_decays_only_when_asked() {
  fit --optimizer sgd --epochs 1 --save plain
  fit --optimizer sgd --epochs 1 --weight-decay 0 --save undecayed
  fit --optimizer sgd --epochs 1 --weight-decay 0.01 --save decayed
  cmp plain undecayed
  if cmp -s plain decayed; then fail "--weight-decay changed nothing"; fi
  refuses 'a step would erase the weights' --lr 0.5 --weight-decay 2
}

a_model_that_loses_to_the_mean_says_so() {
  set -- --sparse --generate 10000,1000,20000 --batch-size 82 --factors 4 --nproc-per-node 1
  train "$@" --epochs 1
  said 'predicting the mean would do better'
  train "$@" --y-range 0,5.5 --lr 0.05
  holds "$(figure valid_loss) < 0.6"
  if grep -q 'would do better' said; then fail "it says that the mean is better"; fi
}

recommendations_are_the_best_unrated_items_with_their_titles() {
  printf 'movieId,title\né23,"Rated, The"\né20,"Up, ""up"""\né16,\033[2J\302\233\n' >titles
  set -- --data ratings --init weights --recommend 'user 4' --top 3 --items titles
  score "$@"
  said 'has no title for 21 of the 24 items'
  tail -n 1 lines >alone
  sed 's/"rating":[0-9.]*,//g' alone >found
  cat >expected <<'END'
{"user":"user 4","recommendations":[{"item":"\u00e920","title":"Up, \"up\""},{"item":"\u00e916","title":"\u001b[2J\u009b"},{"item":"\u00e912","title":null}]}
END
  diff expected found
  holds "($(figure rating) - 3.5) ^ 2 < 0.1"
  score "$@" --nproc-per-node 3
  tail -n 1 lines | diff alone -
  holds "$(grep -c '^{.*}$' lines) == $(wc -l <lines)"
  "$program" --device cpu --factors 2 --epochs 0 --nproc-per-node 1 "$@" >said 2>&1
  said '  item é16  \x1B[2J\x9B'
}

an_unknown_user_or_a_bad_items_file_is_refused_before_training() {
  set -- --data ratings --checkpoint untouched
  refuses '--recommend user 30: no such user has a rating in ratings; give an id' "$@" --recommend 'user 30'
  refuses 'absent: cannot be opened' "$@" --recommend 'user 3' --items absent
  [ ! -e untouched ] || fail "it went on to the checkpoint"
}

rows_follow_their_ids_into_another_order
a_later_file_keeps_known_rows_and_starts_new_ones
a_file_without_ids_goes_by_position_and_so_does_what_comes_of_it
the_release_checkpoint_has_no_range_and_goes_by_position
weights_are_never_silently_used_with_another_range
ratings_outside_the_range_are_refused
weights_that_do_not_suit_the_run_name_the_fix
sgd_decays_only_when_asked
a_model_that_loses_to_the_mean_says_so
recommendations_are_the_best_unrated_items_with_their_titles
an_unknown_user_or_a_bad_items_file_is_refused_before_training
