#!/bin/sh
# headers.sh INCLUDE_FOLDER COMPILER...: the release's headers are at their paths, and those of data/ stand alone.
set -eu
include=$1
shift

for header in lockstep.hpp mpi/communicator.hpp checkpoint/checkpoint.hpp checkpoint/safetensors.hpp \
  cuda/cuda.cuh cuda/connect.cuh cuda/rows.cuh cuda/loader.hpp \
  adapters/thrust.cuh adapters/eigen.hpp adapters/dlpack.hpp adapters/libtorch.hpp adapters/libtorch_sampler.hpp; do
  [ -f "$include/lockstep/$header" ] || { echo "lockstep/$header is gone" >&2 && exit 1; }
done

while read -r header names; do
  for way in -ULOCKSTEP_SEPARATE_COMPILATION -DLOCKSTEP_SEPARATE_COMPILATION; do
    {
      echo "#include <lockstep/data/$header>"
      for name in $names; do echo "using lockstep::$name;"; done
    } | "$@" -std=c++17 -fsyntax-only "$way" -I"$include" -x c++ -
  done
done <<END
batch_sampler.hpp batch_sampler sampler_options sampler_position
weighted_sampler.hpp weighted_sampler sampler_options
length_samplers.hpp length_grouped_sampler token_budget_sampler token_budget_options
document_blocks.hpp document_blocks block_options block_piece
loader.hpp loader loader_options loaded_batch
pad_collate.hpp pad_collate padded_batch
END
