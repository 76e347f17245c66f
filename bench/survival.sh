# shellcheck shell=bash disable=SC2154,SC2016  # bench/run sets the variables, and single quotes hold jq's
# What it costs to be able to lose a rank, and how long a loss holds the MLP up.

prepare_survival() {
  build examples/mlp examples/lockstep-run
  find_pytorch
  install_packages dataset-fashion-mnist || true
}

# outage WORDS VICTIM COMMAND...: kills that child of the launcher, counted from 1, in the second epoch. Prints the seconds
# until a line has these words, which the program prints right before its next step.
outage() {
  local line killed='' launcher
  exec 3< <("${@:3}" 2>&1)
  launcher=$!
  while IFS= read -r -u 3 line; do
    if [[ ! $killed && $line == '{"epoch":'* ]]; then
      sleep 0.1
      # A function leaves a shell above the launcher.
      while (($(pgrep -cP "$launcher") == 1)); do launcher=$(pgrep -P "$launcher"); done
      line=$(pgrep -P "$launcher" | sed -n "$2p")
      killed=$EPOCHREALTIME
      kill -KILL "$line"
    elif [[ $killed && $line == *"$1"* ]]; then
      echo "{\"killed\": $killed, \"resumed\": $EPOCHREALTIME}"
      cat <&3 >/dev/null
      wait $!
      return
    fi
  done
  return 1
}

run_survival() {
  local mode work victim state=$bench/survival-state launch=("$build_dir/examples/lockstep-run" --standalone)
  local mlp=("$build_dir/examples/mlp" --device cpu --json) seconds='seconds: (.resumed - .killed)'
  for mode in '' --shard-optimizer; do
    work="MLP epoch with commits${mode:+, sharded optimizer}"
    # In turns, since the difference is small beside the machine's moods.
    for _ in 1 2 3 4; do
      record "{work: \"$work\", who: \"lockstep\", seconds}" "${launch[@]}" --nproc-per-node "$ranks" --min-ranks 1 \
        "${mlp[@]}" --epochs 4 ${mode:+"$mode"}
      record "{work: \"$work\", who: \"without\", seconds}" "${launch[@]}" --nproc-per-node "$ranks" \
        "${mlp[@]}" --epochs 4 ${mode:+"$mode"}
    done
  done
  launch+=(--nproc-per-node $((ranks + 1)))
  mlp+=(--epochs 3 --shard-optimizer)
  for victim in 1 2 $((ranks + 1)); do
    record "{work: \"from a kill to the next step\", who: \"lockstep\", $seconds}" \
      outage 'resumed from memory' "$victim" "${launch[@]}" --min-ranks 1 "${mlp[@]}"
    record "{work: \"the same, with a replacement\", who: \"lockstep\", $seconds}" \
      outage 'resumed from memory' "$victim" "${launch[@]}" --min-ranks 1 --max-restarts 1 "${mlp[@]}"
    rm -rf "$state"
    record "{work: \"from a kill to the next step\", who: \"a restart\", $seconds}" \
      outage 'resumed from' "$victim" "${launch[@]}" --max-restarts 1 "${mlp[@]}" --checkpoint "$state" --checkpoint-every 100
  done
  rm -rf "$state"
  $have_pytorch && [[ -d /usr/share/datasets/fashion-mnist ]] || return 0
  # With the store that its attempts share by default, the restarted ranks do not find each other.
  TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 record "{work: \"from a kill to the next step\", who: \"torchrun's restart\", $seconds}" \
    outage 'training again' 1 torchrun_locally $((ranks + 1)) --max-restarts 1 "$root/bench/peers/mlp.py" --epochs 2
}
