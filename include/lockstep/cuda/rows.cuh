// Lets `sparse_reducer` and `sharded_table` work on a GPU. It is a header of its own because CUB's sort is slow to
// compile.
#pragma once

#include "lockstep/sparse.hpp"

// After the declarations.
#include "lockstep/detail/api/sparse.ipp"
#include "lockstep/detail/device/cuda/reductions.cuh"
#include "lockstep/detail/rows/cuda_rows.cuh"
