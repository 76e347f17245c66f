// The type of a communicator of GPUs, for any compiler. "lockstep/cuda/connect.cuh" makes one.
#pragma once

#include <cuda_runtime_api.h>

#include "lockstep/communicator.hpp"

namespace lockstep::detail {
class cuda_device;
}  // namespace lockstep::detail

namespace lockstep::cuda {

/// Only a template argument, as in `data_parallel<transport>`.
struct transport {
  using device_type = detail::cuda_device;
  using stream_type = cudaStream_t;
};

using communicator = lockstep::communicator<transport>;

}  // namespace lockstep::cuda
