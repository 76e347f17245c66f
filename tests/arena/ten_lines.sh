#!/usr/bin/env bash
# ten_lines.sh ROOT LOCKSTEP_RUN ARENA COMPILER...: the diff in docs/arena.md has at most ten lines, and the program
# that it starts from trains to the loss that any number of ranks reach.
set -euo pipefail
root=$1 launcher=$2 arena=$3
shift 3
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# shellcheck disable=SC2016  # backticks of Markdown
sed -n '/^```diff/,/^```$/{/^```/!p}' "$root/docs/arena.md" >"$scratch/diff"
(($(grep -c '^+[^+]' "$scratch/diff") <= 10))
patch --reverse --force --fuzz=0 --output="$scratch/single.cpp" "$root/examples/arena/train.cpp" "$scratch/diff"
# Without lockstep on the include path.
"$@" -std=c++17 -O1 "-I$root/examples/arena" "$scratch/single.cpp" -o "$scratch/single"
read -r _ _ before _ after < <("$scratch/single")

for ranks in 1 2 3; do
  "$launcher" --nproc-per-node "$ranks" "$arena" |
    awk -v ranks="$ranks" -v before="${before%,}" -v after="$after" '
      { print }
      $NF > after * 0.9999 && $NF < after * 1.0001 && $NF < before / 4 { right++ }
      END { exit right != ranks }'
done
