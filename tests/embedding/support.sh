# What the scripts that run the embedding trainer share. Their first argument is the program.
# shellcheck shell=sh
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

said() { grep -qF -- "$1" "$folder/said" || fail "expected \"$1\" in: $(cat "$folder/said")"; }
