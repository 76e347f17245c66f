#!/usr/bin/env bash
# Every C++ block of the README and docs/ must stand in a source file that CI compiles. White space does not count,
# and the block's #include lines may stand apart from the rest.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../.."

sources=$(mktemp)
trap 'rm -f "$sources"' EXIT
find examples tests -type f \( -name '*.cpp' -o -name '*.hpp' -o -name '*.cu' -o -name '*.cuh' \) -exec cat {} + |
  grep -v '^#include' | tr -d ' \n' >"$sources"

status=0 blocks=0
while read -r place code; do
  blocks=$((blocks + 1))
  grep -qF -- "$code" "$sources" && continue
  echo "$place: this block is in no compiled source"
  status=1
done < <(awk '/^```cpp/ { place = FILENAME ":" FNR; code = ""; next }
  /^```/ && place { gsub(/ /, "", code); print place, code; place = "" }
  place && !/^#include/ { code = code $0 }' README.md docs/*.md)
echo "$blocks blocks"
((blocks > 0)) && exit "$status"
