// The library on the stand-ins, which engine.cpp compiles once for all suites.
#pragma once

#include "lockstep/cuda/cuda.cuh"
#include "lockstep/cuda/rows.cuh"

LOCKSTEP_DETAIL_INSTANTIATE_ENGINE(extern template, lockstep::detail::cuda_device)
LOCKSTEP_DETAIL_INSTANTIATE_HANDLES(extern template, lockstep::cuda::transport)

namespace standin {

/// `lockstep::cuda::connect`, without compiling the NCCL transport again.
lockstep::cuda::communicator connect(lockstep::job& job, const lockstep::cuda::options& settings = {});

}  // namespace standin
