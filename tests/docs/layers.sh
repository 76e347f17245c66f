#!/usr/bin/env bash
# The headers must be as the docs say: each folder of detail/ includes only those above it in architecture.md's table,
# and reference.md names every public header.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/../../include/lockstep"

status=0 allowed=
# shellcheck disable=SC2016  # Markdown's backticks
mapfile -t layers < <(sed -nE '/^## Layers/,/^## /s/^\| `([a-z]+)` \|.*/\1/p' ../../docs/architecture.md)
for layer in "${layers[@]}"; do
  allowed+=${allowed:+|}$layer
  if grep -rn '#include "lockstep/detail/' "detail/$layer" | grep -vE "\"lockstep/detail/($allowed)/"; then
    echo "detail/$layer must not include the later layers above"
    status=1
  fi
done
for folder in detail/*/; do
  [[ $folder =~ ^detail/($allowed)/$ ]] || { echo "architecture.md does not list $folder" && status=1; }
done
while read -r header; do
  grep -qF "\`$header\`" ../../docs/reference.md || { echo "reference.md does not name $header" && status=1; }
done < <(find . -path ./detail -prune -o -type f -printf '%P\n')
exit "$status"
