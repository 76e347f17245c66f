#!/bin/bash
# A program of several processes that never asks for a report writes one under LOCKSTEP_REPORT.
set -euo pipefail
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

LOCKSTEP_REPORT=$scratch/new/folder "$1" healthy 3 12
cd "$scratch/new/folder"
[[ $(echo *) == 'report.html report.json trace.json' ]]
grep -q '"steps": 12, ' report.json
grep -q '{"rank": 2, .*"weight_per_step": 2[12]\.00' report.json
grep -q 'rank 2 on ' trace.json
