// Collectives on GPUs. For training include "lockstep/cuda/cuda.cuh", which adds the parts that need CUB.
#pragma once

#include "lockstep/cuda/communicator.hpp"
#include "lockstep/cuda/options.hpp"
#include "lockstep/detail/api/communicator.ipp"
#include "lockstep/detail/transport/nccl/transport.cuh"

namespace lockstep::cuda {

/// Connects the job's ranks over NCCL, a GPU each, and makes this rank's GPU the thread's current one.
/// Every rank of the job must call it, and it blocks until all have. Throws if this rank has no GPU. A job of one does
/// not start NCCL. The last copy's destructor waits for queued collectives; destroy graphs that captured any before it.
///
/// A job's first call moves the rank's threads to cores of its GPU's NUMA node until it leaves the job, within what its
/// affinity allows. LOCKSTEP_NO_BIND=1 prevents that.
///
/// After a job has lost a rank, the next one's first call waits for all of the GPU's work. If the GPU has faulted, the
/// process exits, and the job goes on without it too.
///
/// A GPU runs the calls of all its communicators in the order in which they were made. Ranks that share two
/// communicators must therefore make their calls in the same order, also from different threads. Where ranks are
/// threads, a call returns only once the ranks that it needs have queued theirs.
inline communicator connect(job& ranks, const options& settings = {}) {
  communicator world = detail::connect_job<transport>(ranks, [&](detail::group& members) {
    detail::move_near_gpu(members, detail::take_gpu(members, settings));
    return std::make_unique<detail::nccl_transport>(members, settings);
  });
  world.set_stream(settings.stream);
  return world;
}

/// The number of this rank's GPU, as `cudaSetDevice` takes it. Local.
inline int device_of(const communicator& world) noexcept { return detail::comm_of(world).device().gpu(); }

}  // namespace lockstep::cuda
