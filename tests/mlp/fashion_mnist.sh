#!/usr/bin/env bash
# Three epochs at the default settings classify at least 84% of Fashion-MNIST's 10,000 test images.
set -euo pipefail

if [[ ! -d /usr/share/datasets/fashion-mnist ]]; then
  echo "skipped: dataset-fashion-mnist is not installed"
  exit 77
fi
line=$("$1" --json --epochs 3 | tail -n 1)
echo "$line"
[[ $line =~ \"valid_samples\":10000,\"accuracy\":0\.(8[4-9]|9) ]]
