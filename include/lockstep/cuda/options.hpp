// The options of cuda::connect, and the choice of a GPU that follows from them.
#pragma once

#include <nccl.h>

#include <functional>

#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/job.hpp"

namespace lockstep {
namespace cuda {

struct options {
  /// This rank's GPU. By default: that of `nccl`; else the only one visible; else the local rank.
  int device = -1;

  /// The stream of calls that name none. It stays the caller's, and must be of this rank's GPU.
  cudaStream_t stream = nullptr;

  /// A communicator to borrow, with the job's ranks in the job's order. It must outlive lockstep's, and is
  /// never destroyed. Give it on every rank or on none.
  ncclComm_t nccl = nullptr;

  /// Whether a failure may abort `nccl`, which frees it. If not, calls still throw, but a collective
  /// that is stuck holds the GPU until the owner aborts it.
  bool may_abort = false;

  /// Called, on a thread of the library's, just before the communicator is aborted. It must not throw.
  std::function<void()> on_abort;
};

}  // namespace cuda

namespace detail {

inline int count_visible_gpus(const job& ranks) {
  int count = 0;  // Left unwritten when there is no driver.
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  cudaGetLastError();
  throw error(error_kind::system, ranks.rank(),
              concat("no GPU is usable (", status == cudaSuccess ? "none is visible" : cudaGetErrorString(status),
                     "); check the driver and CUDA_VISIBLE_DEVICES, or train on the CPU"));
}

/// The GPU of a communicator that is fit to be borrowed.
inline int gpu_of_borrowed(const job& ranks, const cuda::options& options) {
  int size = 0;
  int rank = 0;
  int gpu = 0;
  if (ncclCommCount(options.nccl, &size) != ncclSuccess || ncclCommUserRank(options.nccl, &rank) != ncclSuccess ||
      ncclCommCuDevice(options.nccl, &gpu) != ncclSuccess) {
    throw error(error_kind::usage, ranks.rank(),
                "the borrowed NCCL communicator is not ready; finish its initialisation first");
  }
  if (size != ranks.size() || ranks.rank() != rank) {
    throw error(error_kind::usage, ranks.rank(),
                concat("the borrowed NCCL communicator is rank ", rank, " of ", size, ", but this is rank ",
                       ranks.rank().value(), " of ", ranks.size(), "; lend one with the job's ranks, or none"));
  }
  if (options.device >= 0 && options.device != gpu) {
    throw error(error_kind::usage, ranks.rank(),
                concat("the borrowed NCCL communicator is on GPU ", gpu, ", not ", options.device,
                       "; leave options.device unset"));
  }
  return gpu;
}

inline int choose_gpu(job& ranks, const cuda::options& options) {
  const int visible = count_visible_gpus(ranks);
  if (options.nccl != nullptr) return gpu_of_borrowed(ranks, options);
  // Processes that see one GPU each may see different ones. Threads cannot.
  if (options.device < 0 && visible == 1 && !state_of(ranks).ranks_are_threads) return 0;
  const int gpu = options.device >= 0 ? options.device : ranks.local_rank().value();
  if (gpu < visible) return gpu;
  throw error(
      error_kind::launch, ranks.rank(),
      concat("needs GPU ", gpu, " but sees ", counted(visible, "GPU"),
             options.device >= 0 ? "; lower options.device" : "; start at most one rank for each GPU of a host"));
}

}  // namespace detail
}  // namespace lockstep
