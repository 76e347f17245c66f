# shellcheck shell=bash
# The stages of tests/run-gpu, in their order. Those that reach NCCL come first, since the stand-ins say least about it.
# shellcheck disable=SC2154,SC2034,SC2317  # tests/run-gpu shares these variables, and stages are called by name

declare -A needs
while read -r name due programs; do
  stage "$name" "$due"
  needs[$name]=$programs
done <<'END'
build          110
two_ranks       35  tests
gpu_step        35  gpu_step
killed_rank     15  faults
deadline        20  faults
mismatch        20  faults tests
surviving       20  faults launcher
three_ranks     20  tests
groups          20  tests
reproducible    20  tests
sparse_rows     20  tests
loader           5  tests
threads         15  tests
four_ranks      15  tests
mlp             15  mlp
sharded_mlp     15  mlp
pipeline_mlp    15  mlp
ddp             25  gpu_step
libtorch        10  libtorch
kernels         10  tests
fused_kernels   10  fused_kernels
pytorch         15  fused_kernels
large_tensor     5  tests
two_libraries    5  two_libraries first_library second_library
autograd         5  autograd
sanitizer       15  tests
END

# libtorch's headers take nvcc longer than any other file, so a whole run compiles them beside the first stages.
builds_libtorch_late() { ((${#chosen[@]} == 0)) && [[ " ${waiting[*]} " == *" libtorch "* ]]; }

stage_build() {
  if builds_libtorch_late; then needs[libtorch]=; fi
  build_programs "${waiting[@]}"
}

after_stage() {
  if [[ $1 == build ]] && builds_libtorch_late; then in_background build "${program[libtorch]#"$build_dir"/}"; fi
}

before_stage() {
  if [[ $1 == libtorch ]] && builds_libtorch_late; then flock "$build_dir/lock" cat "$scratch/background"; fi
  require_programs "$1"
}

# The suites.

# Each of these makes its job fail, so NCCL must start again. They stand apart, lest a broken abort stop the others.
failing_cases='models that differ*,weights that change behind*,gradients that come to overlap*,*layout may change*'
failing_cases+=',*layouts differ between ranks*,keep_sum leaves*'
reproducible_case='reproducible mode gives the same bits*'
group_case='split sorts ranks*'
common_suites=('--test-suite-exclude=groups,kernels,loader,rows'
  "--test-case-exclude=$failing_cases,$reproducible_case,$group_case")

# noting_runs COMMAND...
noting_runs() {
  local status=0
  "$@" | tee "$scratch/output" || status=$?
  note "$(grep -a '^runs by number of ranks' "$scratch/output" || echo "it did not finish")"
  return "$status"
}

# suites RANKS FLAG...: on that many processes, the runs of as many ranks or fewer.
suites() { noting_runs on_ranks "$1" "${program[tests]}" "${@:2}"; }

stage_two_ranks() { suites 2 "${common_suites[@]}"; }
stage_three_ranks() { suites 3 --least-ranks=3 "${common_suites[@]}"; }
stage_four_ranks() { suites 4 --least-ranks=4 "${common_suites[@]}"; }
stage_sparse_rows() { suites 4 --test-suite=rows; }
stage_loader() { suites 2 --test-suite=loader; }
stage_kernels() { noting_runs "${program[tests]}" --test-suite=kernels; }

stage_groups() {
  suites 4 --least-ranks=4 "--test-case=$group_case,two groups train*,*its row and its column*"
}

# Rank 0 takes part in every run, and compares their bits.
stage_reproducible() {
  suites 4 "--test-case=$reproducible_case"
  grep -q ' on 1, .* on 2, .* on 3, .* on 4,' "$scratch/output"
}

why_not_threads() { ((${#cards[@]} > 1)) || echo "ranks that are threads need a card each"; }
stage_threads() { noting_runs "${program[tests]}" --least-ranks=2 "${common_suites[@]}"; }

why_not_large_tensor() { if $rehearsal; then echo "it takes the stand-ins minutes"; fi; }
stage_large_tensor() { noting_runs "${program[tests]}" --no-skip --test-suite=large; }

why_not_sanitizer() {
  if $rehearsal; then echo "it needs a card"; elif ! have compute-sanitizer; then echo "there is no compute-sanitizer"; fi
}
stage_sanitizer() {
  local tool
  for tool in memcheck racecheck; do
    compute-sanitizer --tool "$tool" --error-exitcode 1 "${program[tests]}" --test-suite=kernels
    note "$tool found nothing"
  done
}

why_not_libtorch() {
  if $rehearsal; then
    echo "libtorch needs the real CUDA"
  elif [[ ! -f $(libtorch_prefix)/lib/libtorch_cuda.so ]]; then
    echo "$python has no PyTorch with CUDA"
  fi
}
stage_libtorch() { noting_runs on_ranks 2 "${program[libtorch]}"; }

stage_autograd() { "${program[autograd]}"; }
stage_two_libraries() { "${program[two_libraries]}" "${program[first_library]}" "${program[second_library]}"; }

# Failures. See faults.cpp.

# fault SCENARIO STATUS...: with a rank for each of the exit statuses that are expected.
fault() {
  echo "--- $1"
  on_ranks $(($# - 1)) "${program[faults]}" "$1" 2>&1 || true
  [[ $statuses == "${*:2}" ]] || die "ERROR: in $1 the ranks exited with $statuses, and not with ${*:2}"
}

stage_killed_rank() {
  fault kill-rank-1 0 137 0
  fault kill-rank-0 137 0
}

# NCCL must start within the same deadline.
stage_deadline() {
  export LOCKSTEP_TIMEOUT=6
  fault stall-before-first-step 0 0
  fault stall-between-replays 0 0
}

stage_mismatch() {
  fault different-calls 0 0
  suites 3 "--test-case=$failing_cases"
}

# survive MISHAP RANKS LEFT: that many ranks must end with the right bits, each on the GPU that it began with.
survive() {
  echo "--- $1"
  on_surviving_ranks "$2" "${program[faults]}" survive "$1" 2>&1 | tee "$scratch/output"
  [[ $(grep -ac "ends well, as one of $3," "$scratch/output") == "$3" ]] || die "ERROR: after $1, not $3 ranks ended well"
  if grep -aq 'lockstep: warning: .*leaked' "$scratch/output"; then die "ERROR: after $1, NCCL did not end a communicator"; fi
}

stage_surviving() {
  survive kills 4 2
  LOCKSTEP_TIMEOUT=6 survive stall 3 2
}

# The trainer.

# idx_file PATH BYTE_VALUES EXTENT...: the extents are below 256.
idx_file() {
  local extent size=1
  {
    printf '\0\0\10%b' "\\0$(($# - 2))"
    for extent in "${@:3}"; do
      printf '\0\0\0%b' "\\0$(printf %o "$extent")"
      size=$((size * extent))
    done
    awk -v size="$size" -v values="$2" 'BEGIN { for (i = 0; i < size; ++i) printf "%c", 1 + (i * i + int(i / 784)) % 1009 % values }'
  } >"$1"
}

# like_one_cpu FLAGS JOB...: each job is a number of ranks and its own flags, and must get the loss of one rank on the CPU.
# It needs no data set, and validates on the images that it trains on, so that a few steps move the loss.
like_one_cpu() {
  local split job own flags
  read -ra flags <<<"$1"
  flags+=(--data "$scratch" --batch-size 8 --max-steps 3 --optimizer sgd --json)
  for split in train t10k; do
    idx_file "$scratch/$split-images-idx3-ubyte" 127 24 28 28
    idx_file "$scratch/$split-labels-idx1-ubyte" 9 24
  done
  {
    "${program[mlp]}" --device cpu --nproc-per-node 1 "${flags[@]}"
    for job in "${@:2}"; do
      read -ra own <<<"$job"
      if ((own[0] == 1)); then
        "${program[mlp]}" --device cuda --nproc-per-node 1 "${flags[@]}" "${own[@]:1}"
      else
        on_ranks "${own[0]}" "${program[mlp]}" --device cuda "${flags[@]}" "${own[@]:1}"
      fi
    done
  } | sed 's/"seconds":[^,]*,//' | tee "$scratch/mlp.json"
  judge same_loss "$scratch/mlp.json"
}

stage_mlp() { like_one_cpu "--lr 0.1" 1 2; }

# With so high a rate, a wrong norm or a wrong gradient in any layer shows in the loss.
divided_model="--hidden 33,17,21 --lr 1 --clip-norm 0.25 --accumulate 2"
stage_sharded_mlp() { like_one_cpu "$divided_model" "3 --shard-weights" "4 --shard-weights --shard-group 2"; }
stage_pipeline_mlp() { like_one_cpu "$divided_model" "3 --pipeline-stages 3" "4 --pipeline-stages 2 --shard-optimizer"; }

# The benchmarks.

# judge CHECK FILE...: see judge.awk.
judge() {
  local verdict status=0
  verdict=$(awk -v check="$1" -v missed="$target_missed" -f "$root/tests/cuda/gpu/judge.awk" "${@:2}") || status=$?
  note "$verdict"
  return "$status"
}

# for_each_step_job COMMAND...: one rank never calls NCCL, so two run even on one card.
for_each_step_job() {
  if ! $rehearsal; then on_ranks 1 "$@"; fi
  on_ranks $((${#cards[@]} > 2 ? ${#cards[@]} : 2)) "$@"
}

measure_steps() {
  for_each_step_job "${program[gpu_step]}" --json | show "$scratch/measuring.json"
  mv "$scratch/measuring.json" "$scratch/gpu_step.json"
}

stage_gpu_step() {
  measure_steps
  if ((${#cards[@]} == 1)); then
    note "two ranks share the card, so only their counts and host times mean anything"
  elif ! $rehearsal; then
    judge beside_nccl "$scratch/gpu_step.json"
  fi
  judge counts "$scratch/gpu_step.json"
}

why_not_fused_kernels() { if $rehearsal; then echo "it only measures time"; fi; }

measure_kernels() {
  "${program[fused_kernels]}" --json | tee "$scratch/measuring.json"
  mv "$scratch/measuring.json" "$scratch/fused_kernels.json"
}

stage_fused_kernels() {
  measure_kernels
  judge beside_copy "$scratch/fused_kernels.json"
}

why_not_ddp() { if $rehearsal; then echo "PyTorch needs the real CUDA"; else why_not_libtorch; fi; }
stage_ddp() {
  [[ -f $scratch/gpu_step.json ]] || measure_steps
  "${program[gpu_step]}" --sizes >"$scratch/sizes.json"
  for_each_step_job "$python" "$root/bench/peers/gpu_step.py" "$scratch/sizes.json" | show "$scratch/ddp.json"
  judge beside_ddp "$scratch/gpu_step.json" "$scratch/ddp.json"
}

why_not_pytorch() { why_not_ddp; }
stage_pytorch() {
  [[ -f $scratch/fused_kernels.json ]] || measure_kernels
  "${program[fused_kernels]}" --sizes | "$python" "$root/bench/peers/fused_kernels.py" | tee "$scratch/pytorch.json"
  judge beside_pytorch "$scratch/fused_kernels.json" "$scratch/pytorch.json"
}
