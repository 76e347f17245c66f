// Everything for training on GPUs. Compile with nvcc, and link the CUDA runtime and NCCL.
#pragma once

#include "lockstep/cuda/connect.cuh"
#include "lockstep/cuda/graph.cuh"
#include "lockstep/cuda/reductions.cuh"
#include "lockstep/lockstep.hpp"
