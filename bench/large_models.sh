# shellcheck shell=bash disable=SC2154  # bench/run sets the variables
# The part of bench/run that times full sharding and a pipeline on eight hidden layers of 2048, and weighs a rank's memory.

large_mlp=(--hidden '2048,2048,2048,2048,2048,2048,2048,2048')

# first_samples NAME SIZE COUNT: the start of one of Fashion-MNIST's files, whose samples have SIZE bytes.
first_samples() {
  local whole=$bench/whole-file header=$(($2 == 1 ? 8 : 16))
  zcat "/usr/share/datasets/fashion-mnist/$1-ubyte.gz" >"$whole"
  {
    head -c 4 "$whole"
    printf '\0\0%b%b' "\\x$(printf %x $(($3 / 256)))" "\\x$(printf %x $(($3 % 256)))"
    head -c $((header + $2 * $3)) "$whole" | tail -c +9
  } | gzip -1 >"$bench/few-images/$1-ubyte.gz"
  rm "$whole"
}

prepare_large_models() {
  can_run_large_models=false
  if ! install_packages dataset-fashion-mnist time; then
    say "skipped: the large models, which need Fashion-MNIST and GNU time"
    return
  fi
  can_run_large_models=true
  build examples/mlp
  find_pytorch
  # An epoch is two steps, and its validation takes no time.
  mkdir -p "$bench/few-images"
  first_samples train-images-idx3 784 1024
  first_samples train-labels-idx1 1 1024
  first_samples t10k-images-idx3 784 8
  first_samples t10k-labels-idx1 1 8
}

# large_step WORK WHO COMMAND...: the first epoch warms up. A step is long and the rounds have
# few, so they all count as one round, whose median is taken.
large_step() {
  round=1 OMP_NUM_THREADS=1 record "select(.epoch > 1) | {work: \"$1\", who: \"$2\", seconds: (.seconds * .epoch / .steps)}" \
    "${@:3}" "${large_mlp[@]}" --data "$bench/few-images" --epochs 4
}

# The largest resident set of any of four ranks, with the shared pages that it has touched, less the data set's bytes.
peak_memory() {
  OMP_NUM_THREADS=1 command time -f %M -o "$bench/peak" "$build_dir/examples/mlp" --device cpu --nproc-per-node 4 \
    "${large_mlp[@]}" --max-steps 4 "$@" >&2 &&
    jq "(. * 1024 - 70000 * 785) / 1048576" "$bench/peak"
}

run_large_models() {
  local mlp=("$build_dir/examples/mlp" --device cpu --json --nproc-per-node) peer=$root/bench/peers/large_mlp.py
  local sharded='fully sharded step' pipeline='pipeline step'
  $can_run_large_models || return 0
  if ((round == 1)); then
    record '{work: "fully sharded, peak memory of four ranks", who: "lockstep", mebibytes: .}' peak_memory --shard-weights
    record '{work: "fully sharded, peak memory of four ranks", who: "replicated", mebibytes: .}' peak_memory
  fi
  large_step "$sharded" lockstep "${mlp[@]}" "$ranks" --shard-weights
  large_step "$sharded" replicated "${mlp[@]}" "$ranks"
  if $have_pytorch; then
    GLIBC_TUNABLES=$keep_freed_memory large_step "$sharded" "PyTorch FSDP2" torchrun_locally "$ranks" "$peer" --shard-weights
  fi
  ((ranks > 1 && ranks <= 8)) || return 0
  large_step "$pipeline" lockstep "${mlp[@]}" "$ranks" --pipeline-stages "$ranks"
  large_step "$pipeline" "one core" "${mlp[@]}" 1
  if $have_pytorch; then
    GLIBC_TUNABLES=$keep_freed_memory large_step "$pipeline" "PyTorch 1F1B" torchrun_locally "$ranks" "$peer" --pipeline-stages "$ranks"
  fi
}
