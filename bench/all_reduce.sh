# shellcheck shell=bash disable=SC2154,SC2016  # bench/run sources this, and single quotes hold jq's variables
# The all-reduce benchmark: lockstep, its last release, three MPIs and memcpy. all_reduce.jq compares them.

release=13832a7

# is_stale PROGRAM INPUT...
is_stale() { [[ ! -x $1 || $(find "${@:2}" "$root"/bench/*.hpp -newer "$1") ]]; }

# Builds bench/all_reduce.cpp with the release's headers.
build_release() {
  local folder=$build_dir/release-$release
  release_program=$folder/all_reduce
  is_stale "$release_program" "$root/bench/all_reduce.cpp" || return 0
  if ! git -C "$root" cat-file -e "$release:include" 2>/dev/null; then
    release_program=
    say "skipped: the release, since this checkout has no history with commit $release"
    return
  fi
  say "compiling the release"
  mkdir -p "$folder"
  git -C "$root" archive "$release" include | tar -x -C "$folder"
  "${CXX:-c++}" -std=c++17 -O2 -pthread "-I$folder/include" "$root/bench/all_reduce.cpp" -ldl -o "$release_program"
}

# build_mpi_peer NAME FLAG...: for this processor, so that its scaling loop is as fast as it can be.
build_mpi_peer() {
  local program=$bench/all_reduce.$1 source=$root/bench/peers/mpi_all_reduce.cpp
  if is_stale "$program" "$source"; then
    "${CXX:-c++}" -std=c++17 -O3 -march=native -D{OMPI,MPICH}_SKIP_MPICXX "-I$root/bench" "$source" "${@:2}" -o "$program"
  fi
  mpis+=("$1")
}

# build_mpi_from_pypi NAME TITLE REQUIREMENT: each in an environment of its own, since their files have the same names.
build_mpi_from_pypi() {
  local folder=$root/build/$1
  if python_environment "$1" "$3" >/dev/null; then
    build_mpi_peer "$1" "-I$folder/include" "-L$folder/lib" "-Wl,-rpath,$folder/lib" -lmpi
  else
    say "skipped: $2, which could not be installed"
  fi
}

prepare_all_reduce() {
  local flags
  build bench/all_reduce bench/memcpy_floor
  build_release
  mpis=()
  if have mpirun.openmpi && read -ra flags < <(pkg-config --cflags --libs ompi-c); then
    build_mpi_peer openmpi "${flags[@]}"
  else
    say "skipped: Open MPI, which is not installed"
  fi
  build_mpi_from_pypi mpich MPICH mpich==5.0.2
  build_mpi_from_pypi intelmpi "Intel MPI" impi-devel==2021.18.1
}

# time_mpi TITLE SETTINGS COMMAND...: the settings are variables' assignments.
time_mpi() {
  local settings
  read -ra settings <<<"$2"
  record ". + {who: \"$1\", settings: \"$2\"}" env "GLIBC_TUNABLES=$keep_freed_memory" "${settings[@]}" "${@:3}"
}

# Each of these takes sizes, and runs an MPI as it comes and with the settings that are faster at some size. Ranks are
# bound to cores, data goes through shared memory, and the launchers talk on loopback.

time_openmpi() {
  local settings
  for settings in '' OMPI_MCA_btl_vader_single_copy_mechanism=none; do
    time_mpi "Open MPI" "$settings" mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to core:overload-allowed \
      --mca pml ob1 --mca btl self,vader --mca oob_tcp_if_include lo -n "$ranks" "$bench/all_reduce.openmpi" "$@"
  done
}

time_mpich() {
  local settings
  for settings in '' MPIR_CVAR_DEVICE_COLLECTIVES=none; do
    time_mpi MPICH "$settings" MPIR_CVAR_CH4_NETMOD=ucx UCX_TLS=self,sm "$root/build/mpich/bin/mpiexec" \
      -launcher fork -iface lo -bind-to core -n "$ranks" "$bench/all_reduce.mpich" "$@"
  done
}

# By itself it copies with SSE on AMD processors. Algorithm 8 is the ring.
time_intelmpi() {
  local settings folder=$root/build/intelmpi
  for settings in '' I_MPI_SHM=bdw_avx2 'I_MPI_SHM=bdw_avx2 I_MPI_ADJUST_ALLREDUCE=8'; do
    time_mpi "Intel MPI" "$settings" "I_MPI_ROOT=$folder" "PATH=$folder/bin:$PATH" I_MPI_FABRICS=shm I_MPI_PIN=1 \
      "$folder/bin/mpiexec.hydra" -bootstrap fork -iface lo -n "$ranks" "$bench/all_reduce.intelmpi" "$@"
  done
}

# time_all_reduces BYTES...
time_all_reduces() {
  local mpi
  ours '.who = "lockstep"' "$bench/all_reduce" --bytes "$@"
  if [[ $release_program ]]; then ours '.who = "the release"' "$release_program" --bytes "$@"; fi
  for mpi in "${mpis[@]}"; do "time_$mpi" "$@"; done
}

run_all_reduce() {
  # The probe spins, so each rank needs a core.
  if ((ranks <= $(env -u OMP_NUM_THREADS nproc))); then local -x LOCKSTEP_BENCH_PROBE=$bench/latency-probe; fi
  # The small sizes depend most on where the cores are, and cost little.
  for _ in 1 2 3; do time_all_reduces $((4 << 10)) $((64 << 10)) $((1 << 20)); done
  time_all_reduces $((25 << 20)) $((100 << 20)) $((418 << 20))
  ours '. + {who: "memcpy"}' "$bench/memcpy_floor"
}
