#!/usr/bin/env bash
# two_trainers.sh MANUAL: prints one program with both sides of the manual's diff. $TRAINER chooses which one runs.
set -euo pipefail

# shellcheck disable=SC2016  # Markdown's backticks
lines=$(sed -n '/^```diff/,/^```$/{/^```/d;p}' "$1")
grep '^.#include' <<<"$lines" | cut -c2-
for side in alone:+ parallel:-; do
  echo "namespace ${side%:*} {"
  # Only the real main may leave out its return.
  grep -v -e '^.#include' -e "^[${side#*:}]" <<<"$lines" | cut -c2- | sed '$s/}/return 0; }/'
  echo '}'
done
echo 'int main(int argc, char** argv) {'
echo '  return (std::getenv("TRAINER") == std::string("alone") ? alone::main : parallel::main)(argc, argv);'
echo '}'
