// Connects GPUs for a trainer that a host compiler builds, as those on libtorch are. Only gpus.cu needs nvcc.
#pragma once

#include "lockstep/cuda/communicator.hpp"

namespace trainer {

struct gpu_world {
  lockstep::cuda::communicator world;
  int device;
};

/// Every rank must call it.
gpu_world connect_gpus(lockstep::job& job);

}  // namespace trainer
