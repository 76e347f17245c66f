# shellcheck shell=bash
# Finds the cards, tools, libraries and headers of the machine, or says at once all that is missing.
# shellcheck disable=SC2154,SC2034  # tests/run-gpu shares these variables

third_party_headers=(doctest/doctest.h CLI/CLI.hpp nlohmann/json.hpp zlib.h zconf.h)

# header_path NAME: where the compiler finds that header.
header_path() { echo "#include <$1>" | "${CXX:-c++}" -M -x c++ - 2>/dev/null | grep -o "[^ ]*/$1" | sed -n 1p; }

copy_headers() {
  local header path
  mkdir -p "$1"
  for header in "${third_party_headers[@]}"; do
    path=$(header_path "$header") || die "$header is not installed here; tests/run installs it"
    if [[ $header == */* ]]; then path=${path%/*}; fi
    cp -rL "$path" "$1"
  done
  if git check-ignore -q "$1" 2>/dev/null; then say "git ignores $1, so a copy of the working tree may leave it out"; fi
  say "copied the headers to $1"
}

# offer_library NAME FILE: lets -lNAME find a library that has only its versioned name.
offer_library() { ln -sf "$2" "$build_dir/libraries/lib$1.so"; }

find_build_tools() {
  local tool
  have "${CXX:-c++}" || missing+=("a C++ compiler")
  # pip puts its programs beside a Python that need not be on the PATH.
  have meson && have ninja || PATH+=:$("$python" -c 'import sysconfig; print(sysconfig.get_path("scripts"))' 2>/dev/null) || true
  for tool in meson ninja; do
    have "$tool" || missing+=("$tool: on a machine that is online run \`pip download $tool\`, and install that wheel here")
  done
}

find_headers() {
  local header absent=()
  if [[ -d $headers ]]; then export CPLUS_INCLUDE_PATH=$headers${CPLUS_INCLUDE_PATH:+:$CPLUS_INCLUDE_PATH}; fi
  for header in "${third_party_headers[@]}"; do header_path "$header" >/dev/null || absent+=("$header"); done
  ((${#absent[@]} == 0)) || missing+=("${absent[*]}: install doctest-dev, libcli11-dev, nlohmann-json3-dev and zlib1g-dev,
    or run \`tests/run-gpu --copy-headers\` on a machine that has them, and bring the folder gpu-headers along")
}

find_nccl() {
  local wheel
  if [[ -f $cuda_home/include/nccl.h ]] || [[ -f /usr/include/nccl.h || -f /usr/local/include/nccl.h ]]; then return; fi
  if ! wheel=$("$python" -c 'import nvidia.nccl as nccl; print(list(nccl.__path__)[0])' 2>/dev/null); then
    missing+=("NCCL, which is not in $cuda_home, the system or a wheel of $python: install libnccl-dev or pip's nvidia-nccl")
    return
  fi
  say "using the NCCL in $wheel"
  offer_library nccl "$wheel/lib/libnccl.so.2"
  export CPLUS_INCLUDE_PATH=${CPLUS_INCLUDE_PATH:+$CPLUS_INCLUDE_PATH:}$wheel/include
  LD_LIBRARY_PATH+=:$wheel/lib
}

find_cuda() {
  local nvcc
  if ! nvcc=$(command -v nvcc || command -v /usr/local/cuda/bin/nvcc); then
    missing+=("nvcc: install the CUDA toolkit")
    return
  fi
  cuda_home=$(dirname "$(dirname "$(realpath "$nvcc")")")
  # No entry may be empty, which would mean the current folder.
  export PATH=$PATH:$cuda_home/bin
  export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$cuda_home/lib64:$cuda_home/lib
  find_nccl
}

find_zlib() {
  local zlib
  zlib=$("${CXX:-c++}" -print-file-name=libz.so.1 2>/dev/null) || true
  if [[ $zlib == /* ]]; then offer_library z "$zlib"; fi
}

# Sets `cards` to what CUDA_VISIBLE_DEVICES calls each card.
find_cards() {
  local name capability driver
  if [[ -v CUDA_VISIBLE_DEVICES ]]; then
    IFS=, read -ra cards <<<"$CUDA_VISIBLE_DEVICES"
  else
    mapfile -t cards < <(nvidia-smi --query-gpu=index --format=csv,noheader 2>/dev/null | grep -x '[0-9]*')
  fi
  IFS=, read -r name capability driver < <(nvidia-smi --query-gpu=name,compute_cap,driver_version --format=csv,noheader \
    2>/dev/null) || true
  if [[ $capability != *[0-9].[0-9] ]]; then cards=() capability=9.0; fi
  ((${#cards[@]})) || $build_only ||
    die "there is no GPU here, so nothing ran; without one, --rehearse runs on stand-ins and --build-only compiles"
  meson_options+=("-Dgpu_architecture=sm_${capability//[ .]/}")
  title="On ${#cards[@]} x $name, driver$driver"
}

refuse_if_missing() {
  ((${#missing[@]} == 0)) || die "nothing ran, because this machine lacks:$(printf '\n  %s' "${missing[@]}")"
}

# ICU, OpenBLAS, MPI and pkg-config may all be absent.
prepare_machine() {
  local missing=()
  logs=${logs:-$build_dir/gpu-logs}
  build_dir=$root/build/gpu
  meson_options=(-Dcuda=enabled -Dmpi=disabled -Ducx=disabled -Dwerror=false)
  find_cards
  mkdir -p "$build_dir/libraries"
  export LIBRARY_PATH=$build_dir/libraries${LIBRARY_PATH:+:$LIBRARY_PATH}
  # A copy from a machine whose clock is ahead would never count as built.
  find "$root" -path "$root/build" -prune -o -type f -newermt now -exec touch -c {} +
  find_build_tools
  find_cuda
  find_zlib
  find_headers
  refuse_if_missing
}

# It builds where tests/run does, to use its objects. With two cards, some stages share a card and some do not.
prepare_rehearsal() {
  local missing=()
  logs=${logs:-$build_dir/rehearsal-logs}
  # The stand-ins are slow, and their machine may have two cores.
  seconds=${seconds:-$((4 * usual_seconds))}
  meson_options=()
  cards=(0 1)
  title="REHEARSAL on CPU stand-ins for CUDA and NCCL: nothing here runs on a GPU, or is timed as one"
  find_build_tools
  find_headers
  refuse_if_missing
}
