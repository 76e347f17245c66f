// Everything for training on GPUs. Compile with nvcc, and link the CUDA runtime and NCCL.
#pragma once

#include "lockstep/cuda/connect.cuh"
#include "lockstep/detail/api/graph.cuh"
#include "lockstep/detail/device/cuda/reductions.cuh"
#include "lockstep/lockstep.hpp"
