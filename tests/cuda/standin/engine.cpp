#include "cuda/standin/engine.hpp"

#include "lockstep/cuda/src.cuh"

LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(template, lockstep::detail::cuda_device)

lockstep::cuda::communicator standin::connect(lockstep::job& job, const lockstep::cuda::options& settings) {
  return lockstep::cuda::connect(job, settings);
}
