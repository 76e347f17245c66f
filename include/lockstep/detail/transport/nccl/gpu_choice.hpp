// Which GPU a rank takes.
#pragma once

#include <nccl.h>

#include "lockstep/cuda/options.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

inline int count_visible_gpus(const group& ranks) {
  int count = 0;  // Left unwritten when there is no driver.
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  throw error(error_kind::system, ranks.job_rank(),
              concat("no GPU is usable (", status == cudaSuccess ? "none is visible" : cudaGetErrorString(status),
                     "); check the driver and CUDA_VISIBLE_DEVICES, or train on the CPU"));
}

/// The GPU of a communicator that is fit to be borrowed.
inline int gpu_of_borrowed(const group& ranks, const cuda::options& options) {
  int size = 0;
  int rank = 0;
  int gpu = 0;
  if (ncclCommCount(options.nccl, &size) != ncclSuccess || ncclCommUserRank(options.nccl, &rank) != ncclSuccess ||
      ncclCommCuDevice(options.nccl, &gpu) != ncclSuccess) {
    throw error(error_kind::usage, ranks.job_rank(),
                "the borrowed NCCL communicator is not ready; finish its initialisation first");
  }
  if (size != ranks.size() || ranks.rank() != rank) {
    throw error(error_kind::usage, ranks.job_rank(),
                concat("the borrowed NCCL communicator is rank ", rank, " of ", size, ", but this is rank ",
                       ranks.rank(), " of ", ranks.size(), "; lend one with the job's ranks, or none"));
  }
  if (options.device >= 0 && options.device != gpu) {
    throw error(error_kind::usage, ranks.job_rank(),
                concat("the borrowed NCCL communicator is on GPU ", gpu, ", not ", options.device,
                       "; leave options.device unset"));
  }
  return gpu;
}

inline int choose_gpu(const group& ranks, const cuda::options& options) {
  const int visible = count_visible_gpus(ranks);
  if (options.nccl != nullptr) return gpu_of_borrowed(ranks, options);
  // Processes that see one GPU each may see different ones. Threads cannot.
  if (options.device < 0 && visible == 1 && !ranks.membership().ranks_are_threads()) return 0;
  const int gpu = options.device >= 0 ? options.device : ranks.membership().local_rank();
  if (gpu < visible) return gpu;
  throw error(
      error_kind::launch, ranks.job_rank(),
      concat("needs GPU ", gpu, " but sees ", counted(visible, "GPU"),
             options.device >= 0 ? "; lower options.device" : "; start at most one rank for each GPU of a host"));
}

}  // namespace lockstep::detail
