#include "embedding/cuda_math.cuh"
#include "embedding/train.hpp"
#include "lockstep/cuda/connect.cuh"

namespace embedding {

int train_on_gpu(lockstep::job& job, const settings& chosen) {
  return train<cuda_math>(lockstep::cuda::connect(job), chosen);
}

}  // namespace embedding
