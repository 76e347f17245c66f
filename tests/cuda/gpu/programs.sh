# shellcheck shell=bash
# The programs that the stages need: where they lie, how they are built, and how their ranks are started.
# shellcheck disable=SC2154,SC2034  # tests/run-gpu shares these variables

declare -A program

# Each name has a target for a card, and one for a rehearsal.
locate_programs() {
  local name on_card rehearsed
  while read -r name on_card rehearsed; do
    if $rehearsal; then program[$name]=$build_dir/$rehearsed; else program[$name]=$build_dir/$on_card; fi
  done <<'END'
tests           tests/cuda/gpu/gpu_tests           tests/cuda/gpu/rehearsed_tests
faults          tests/cuda/gpu/gpu_faults          tests/cuda/gpu/rehearsed_faults
gpu_step        bench/gpu_step                     tests/cuda/gpu/rehearsed_step
mlp             examples/mlp                       tests/cuda/gpu/rehearsed_mlp
autograd        tests/autograd/autograd_gpu_tests  tests/autograd/autograd_tests
two_libraries   tests/cuda/gpu/gpu_two_libraries   tests/cuda/two_libraries
first_library   tests/cuda/gpu/libgpu_first.so     tests/cuda/libfirst.so
second_library  tests/cuda/gpu/libgpu_second.so    tests/cuda/libsecond.so
print_stack     tests/cuda/gpu/libprint_stack.so   tests/cuda/gpu/libprint_stack.so
launcher        examples/lockstep-run              examples/lockstep-run
fused_kernels   bench/fused_kernels
libtorch        tests/cuda/gpu/gpu_libtorch_tests
END
  print_stack=${program[print_stack]}
}

# build_programs STAGE...: builds what those need, and as much of it as it can.
build_programs() {
  local name each status=0
  local -A targets=([print_stack]=1)
  for name; do
    # A rehearsal has no programs for the stages that it skips.
    if $rehearsal && declare -F "why_not_$name" >/dev/null && [[ $("why_not_$name") ]]; then continue; fi
    for each in ${needs[$name]:-}; do targets[$each]=1; done
  done
  configure "${meson_options[@]}"
  build build.ninja
  for name in "${!targets[@]}"; do
    targets[$name]=${program[$name]#"$build_dir"/}
    ninja -C "$build_dir" -t query "${targets[$name]}" &>/dev/null && continue
    unset "targets[$name]"
    # Only PyTorch with CUDA has that one, and its stage is skipped without.
    [[ $name == libtorch ]] || { say "ERROR: Meson left out $name; see $build_dir/setup.log" && status=1; }
  done
  build -k 0 "${targets[@]}" && return "$status"
}

# After a build that failed, a program may be missing, or left from earlier sources.
require_programs() {
  local name
  for name in ${needs[$1]:-}; do
    [[ $(ninja -C "$build_dir" -n "${program[$name]#"$build_dir"/}" 2>&1) == *"no work to do"* ]] && continue
    note "$name was not built"
    return 1
  done
}

# Below the ports that the kernel hands out.
free_port() {
  local port
  while port=$((20000 + RANDOM % 10000)) && grep -qs ":$(printf %04X "$port") " /proc/net/tcp{,6}; do :; done
  echo "$port"
}

# nccl_variables RANK RANKS: prints one on each line.
nccl_variables() {
  echo NCCL_SOCKET_IFNAME=lo
  (($2 > ${#cards[@]})) || return 0
  # NCCL refuses two ranks on one card of one host, so each claims a host of its own, and they talk over loopback.
  printf '%s\n' "CUDA_VISIBLE_DEVICES=${cards[$1 % ${#cards[@]}]}" "NCCL_HOSTID=rank-$1" NCCL_NET=Socket \
    NCCL_IB_DISABLE=1 NCCL_MNNVL_ENABLE=0 NCCL_NVLS_ENABLE=0 NCCL_MAX_CTAS=2
}

# on_surviving_ranks RANKS COMMAND...: under the launcher, which goes on while two remain.
on_surviving_ranks() {
  local rank
  for ((rank = 0; rank < $1; ++rank)); do nccl_variables "$rank" "$1" >"$scratch/variables-$rank"; done
  # shellcheck disable=SC2016  # each rank's shell expands these
  "${program[launcher]}" --standalone --nproc-per-node "$1" --min-ranks 2 \
    bash -c 'mapfile -t variables <"$0-$LOCAL_RANK" && exec env "${variables[@]}" "$@"' "$scratch/variables" "${@:2}"
}

# on_ranks RANKS COMMAND...: sets `statuses` to the ranks' exit statuses, and fails unless all are 0. No launcher is
# used, since it would end a rank that hangs after a failure, and so hide the hang.
on_ranks() {
  local rank pid pids=() status variables port
  port=$(free_port)
  for ((rank = 0; rank < $1; ++rank)); do
    variables=({,LOCAL_}"RANK=$rank" {,LOCAL_}"WORLD_SIZE=$1" MASTER_ADDR=127.0.0.1 "MASTER_PORT=$port")
    mapfile -t -O "${#variables[@]}" variables < <(nccl_variables "$rank" "$1")
    env "${variables[@]}" "${@:2}" &
    pids+=($!)
  done
  statuses=
  for pid in "${pids[@]}"; do
    status=0
    wait "$pid" || status=$?
    statuses+=${statuses:+ }$status
  done
  [[ $statuses != *[1-9]* ]] || { echo "the ranks' exit statuses: $statuses" >&2 && return 1; }
}
