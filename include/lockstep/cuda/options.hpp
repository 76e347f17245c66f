// The options of cuda::connect.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <functional>

namespace lockstep::cuda {

struct options {
  /// This rank's GPU. By default: that of `nccl`; else the only one visible; else the local rank with which the
  /// process started.
  int device = -1;

  /// The stream of calls that name none. It stays the caller's, and must be of this rank's GPU.
  cudaStream_t stream = nullptr;

  /// A communicator to borrow, with the job's ranks in the job's order. It must outlive lockstep's, and is
  /// never destroyed. Give it on every rank or on none. Its owner may use it between lockstep's calls, so
  /// nothing watches it in the background: a network error shows at the next call, or at the deadline.
  /// It is refused if `job::can_survive`.
  ncclComm_t nccl = nullptr;

  /// Whether a failure may abort `nccl`, which frees it. If not, calls still throw, but a collective
  /// that is stuck holds the GPU until the owner aborts it.
  bool may_abort = false;

  /// Called, on a thread of the library's, just before the communicator is aborted. It must not throw.
  std::function<void()> on_abort;
};

}  // namespace lockstep::cuda
