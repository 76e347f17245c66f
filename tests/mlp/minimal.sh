#!/usr/bin/env bash
# The smallest trainer finds the weights that made its data, alone and on three ranks, in under 60 lines.
set -euo pipefail
minimal=$1 lockstep_run=$2

found_planted_weights() { awk '{ if (($1 - (NR - 1)) ^ 2 > 1e-4) wrong = 1 } END { exit wrong || NR != 8 }'; }

"$minimal" | found_planted_weights
"$lockstep_run" --nproc-per-node 3 "$minimal" | found_planted_weights
(($(wc -l <"$(dirname "$0")/../../examples/minimal/main.cpp") < 60))
