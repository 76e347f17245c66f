// Collectives on GPUs. For training include "lockstep/cuda/cuda.cuh", which adds the parts that need CUB.
#pragma once

#include "lockstep/communicator.hpp"
#include "lockstep/detail/transport/nccl/transport.cuh"

namespace lockstep::cuda {

/// Only a template argument, as in `data_parallel<transport>`.
using transport = detail::nccl_transport;
using communicator = lockstep::communicator<transport>;

/// Connects the job's ranks over NCCL, a GPU each, and makes this rank's GPU the thread's current one.
/// Every rank must call it, and it blocks until all have. A world of one does not start NCCL.
/// The last copy's destructor waits for queued collectives; destroy graphs that captured any before it.
inline communicator connect(job& ranks, const options& settings = {}) {
  communicator world(ranks, settings);
  world.set_stream(settings.stream);
  return world;
}

/// The number of this rank's GPU, as `cudaSetDevice` takes it.
inline int device_of(const communicator& world) noexcept { return detail::channel_of(world).device().gpu(); }

}  // namespace lockstep::cuda
