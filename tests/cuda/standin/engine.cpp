#include "cuda/standin/engine.hpp"

LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(template, lockstep::detail::cuda_device)
LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(template, lockstep::cuda::transport)

lockstep::cuda::communicator standin::connect(lockstep::job& job, const lockstep::cuda::options& settings) {
  return lockstep::cuda::connect(job, settings);
}
