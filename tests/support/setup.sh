# shellcheck shell=bash
# Installing, configuring and building, for every script of the project. Source it. It writes only to stderr.
#   LOCKSTEP_MESON_OPTIONS  further arguments for `meson setup`, such as -Dcuda=disabled
#   LOCKSTEP_JOBS           how many compilers or tests run at once (default: one per core)
#   LOCKSTEP_PYTHON         the Python that has PyTorch, for the peers and for libtorch (default: python3)
#   LOCKSTEP_NEED_PYTORCH   if set, a test that lacks PyTorch fails instead of being skipped

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
build_dir=$root/build
python=${LOCKSTEP_PYTHON:-python3}
jobs=${LOCKSTEP_JOBS:-$(env -u OMP_NUM_THREADS nproc)}

say() { echo "${0#./}: $*" >&2; }

die() {
  say "$@"
  exit 1
}

have() { command -v "$1" >/dev/null; }

# install_packages PACKAGE...: installs those of these Debian packages that are missing, or says why not and fails.
install_packages() {
  local package missing=() apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=120)
  if ! have dpkg-query; then
    say "without apt, nothing is installed for you; on Debian this step needs: $*"
    return 1
  fi
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  if ((EUID != 0)); then
    if have sudo && { [[ -t 0 ]] || sudo -n true 2>/dev/null; }; then
      apt=(sudo "${apt[@]}")
    else
      say "cannot install without root; run: sudo apt-get install ${missing[*]}"
      return 1
    fi
  fi
  say "installing ${missing[*]}"
  # One unreachable source fails the update, and the packages may well come from another.
  [[ ${apt_is_updated:-} ]] || { "${apt[@]}" update >&2 && apt_is_updated=1; } || true
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 && return
  say "could not install ${missing[*]}"
  return 1
}

# install_build_tools [PACKAGE...]: what every build needs, and these too. It goes on after a failure, since the same
# things may have been installed in another way; Meson then names what is really missing.
# shellcheck disable=SC2120
install_build_tools() {
  local packages=(libcli11-dev nlohmann-json3-dev zlib1g-dev libicu-dev libopenblas-dev libucx-dev "$@")
  have c++ || packages+=(g++)
  have meson || packages+=(meson)
  have ninja || packages+=(ninja-build)
  have pkg-config || packages+=(pkg-config)
  install_packages "${packages[@]}" || true
  if ! have meson || ! have ninja; then die "cannot build without meson and ninja"; fi
}

# Prints the folder with include/ and lib/ of the libtorch inside $python's PyTorch, or nothing.
libtorch_prefix() {
  local package
  package=$("$python" -c 'import importlib.util as u; print(u.find_spec("torch").origin)' 2>/dev/null) || return 0
  # conda's package links to a library in the environment's own lib/.
  dirname "$(dirname "$(realpath -m "$(dirname "$package")/lib/libtorch.so")")"
}

# torchrun_locally RANKS SCRIPT [ARGUMENT...]: on loopback, with a thread for each rank.
torchrun_locally() {
  OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo "$python" -m torch.distributed.run --standalone --local-addr 127.0.0.1 \
    --nproc-per-node "$@"
}

# Prints a flag that lets GCC take 2 GiB before it collects garbage, if there is memory for that. It saves a tenth of the
# time, and changes no output.
roomy_heap() {
  local kib
  kib=$(awk '/^MemTotal:/ { print $2 }' /proc/meminfo)
  if ((kib >> 20 >= 4 * ($(env -u OMP_NUM_THREADS nproc) + 2))) && [[ $(${CXX:-c++} -v 2>&1) == *'gcc version'* ]]; then
    echo --param=ggc-min-heapsize=2097152
  fi
}

# configure [OPTION...]: sets $build_dir up, and again whenever the options or the installed packages have changed.
# shellcheck disable=SC2120
configure() {
  local options state
  read -ra options <<<"${LOCKSTEP_MESON_OPTIONS:-}"
  options=(-D{tests,examples,bench}"=auto" "-Dlibtorch=$(libtorch_prefix)" "${options[@]}" "$@")
  state=$({
    echo "$root ${CXX:-} $python ${options[*]}"
    command -v nvcc mpicc || true
    dpkg-query -W 2>/dev/null || true
  } | cksum)
  mkdir -p "$build_dir"
  (
    flock 9
    [[ -f $build_dir/build.ninja && $(cat "$build_dir/configured-for" 2>/dev/null) == "$state" ]] && exit
    # Meson remembers the headers that it did not find. Unlike --wipe, this makes it look again and keeps the objects.
    rm -f "$build_dir/meson-private/coredata.dat" "$build_dir/configured-for"
    if ! CXXFLAGS="${CXXFLAGS:-} $(roomy_heap)" meson setup "${options[@]}" "$build_dir" "$root" >"$build_dir/setup.log" 2>&1; then
      cat "$build_dir/setup.log" >&2
      exit 1
    fi
    sed -n 's/^ *\(.*[^ ]\) *: NO$/\1/p' <(sed -n '/^lockstep [0-9]/,$p' "$build_dir/setup.log") |
      while read -r part; do say "left out, as not found or turned off: $part"; done
    echo "$state" >"$build_dir/configured-for"
  ) 9>"$build_dir/lock"
}

# build TARGET...: paths under $build_dir. The lock lets a launcher start one script several times at once.
build() { flock "$build_dir/lock" ninja -C "$build_dir" -j "$jobs" "$@" >&2; }

# programs_in FOLDER: the names of the programs that this configuration can build there.
programs_in() {
  flock "$build_dir/lock" ninja -C "$build_dir" build.ninja >&2
  ninja -C "$build_dir" -t targets all | sed -n "s|^$1/\([^/.]*\): cpp_LINKER.*|\1|p"
}

# python_environment NAME REQUIREMENT...: prints the Python of a virtual environment under build/ that has these.
python_environment() {
  local folder=$root/build/$1
  shift
  if [[ $(cat "$folder/requirements" 2>/dev/null) != "$*" ]]; then
    python3 -c 'import ensurepip' 2>/dev/null || install_packages python3-venv || return
    say "installing $* into $folder"
    python3 -m venv "$folder" >&2 && "$folder/bin/pip" install --quiet "$@" >&2 || return
    echo "$*" >"$folder/requirements"
  fi
  echo "$folder/bin/python"
}

# conda_environment NAME PACKAGE...: prints the folder of an environment under build/ that has these, from conda-forge.
conda_environment() {
  local folder=$root/build/$1
  shift
  if [[ $(cat "$folder/requirements" 2>/dev/null) != "$*" ]]; then
    have micromamba || return
    say "installing $* into $folder"
    rm -rf "$folder"
    micromamba create -q -y -p "$folder" -c conda-forge "$@" >&2 || return
    echo "$*" >"$folder/requirements"
  fi
  echo "$folder"
}

# Sets $python and LOCKSTEP_PYTHON to a Python that has PyTorch and transformers, which it installs under build/ if need
# be. PyPI's PyTorch brings all of CUDA with it, so without a GPU conda-forge's comes first.
install_pytorch() {
  local found others=(numpy safetensors transformers) modules='torch, numpy, safetensors, transformers'
  [[ -z ${LOCKSTEP_PYTHON:-} ]] || modules=torch
  if "$python" -c "import $modules" 2>/dev/null; then
    return
  elif ! nvidia-smi -L &>/dev/null && found=$(conda_environment pytorch-cpu pytorch-cpu=2.13 python=3.12 "${others[@]}"); then
    python=$found/bin/python
  elif found=$(python_environment pytorch 'torch==2.13.*' "${others[@]}"); then
    python=$found
  else
    return 1
  fi
  export LOCKSTEP_PYTHON=$python
}

# without_pytorch REASON: ends a test that cannot run, as skipped or as failed.
without_pytorch() {
  [[ -z ${LOCKSTEP_NEED_PYTORCH:-} ]] || die "$1"
  say "skipped: $1"
  exit 77
}

# run_tests [OPTION...]: builds and runs what these options of `meson test` select. The counts go to stdout.
run_tests() {
  local log status=0
  log=$build_dir/meson-logs/testlog-default.json
  rm -f "$log"
  # The longest tests mostly wait, for a launcher or a timeout.
  meson test -C "$build_dir" --setup default --num-processes $((2 * jobs)) --print-errorlogs "$@" >&2 || status=$?
  if [[ ! -s $log ]]; then
    say "no test ran: the build failed, or there is no such suite"
    echo "0 passed, 1 failed, 0 skipped"
    return 1
  fi
  awk -f "$root/tests/support/count_results.awk" "$log" && return "$status"
}
