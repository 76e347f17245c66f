#include "lockstep/cuda/cuda.cuh"
#include "mlp/train.hpp"

int mlp::train_on_cuda(lockstep::job& job, const settings& chosen) {
  auto world = lockstep::cuda::connect(job);  // makes this rank's GPU the current one
  const auto gpu = autograd::make_cuda_device();
  world.set_stream(static_cast<cudaStream_t>(gpu->stream()));
  return train(world, chosen, *gpu);
}
