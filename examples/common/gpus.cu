#include "common/gpus.hpp"
#include "lockstep/cuda/src.cuh"

trainer::gpu_world trainer::connect_gpus(lockstep::job& job) {
  const lockstep::cuda::communicator world = lockstep::cuda::connect(job);
  return {world, lockstep::cuda::device_of(world)};
}
