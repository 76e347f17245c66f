#!/bin/sh
# F17: four ranks reduce 32 MiB each while /dev/shm holds 64 MiB, and leave nothing in it.
# Usage: small_shm.sh SCENARIO
set -eu

if [ "${2:-}" != inside ]; then
  for flags in -m -rm; do
    if unshare "$flags" mount -t tmpfs tmpfs /dev/shm 2>/dev/null; then exec unshare "$flags" "$0" "$1" inside; fi
  done
  echo "skipped: no privilege to make a mount namespace"
  exit 77
fi

mount -t tmpfs -o size=64m tmpfs /dev/shm
output=$("$1" large 4)
echo "$output"
[ "$(echo "$output" | grep -c '^done')" = 4 ]
[ "$(echo "$output" | grep -c WRONG)" = 0 ]
if "$1" kill 4; then exit 1; fi
[ -z "$(ls -A /dev/shm)" ]
