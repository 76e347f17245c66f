// Connects CPU ranks on any number of hosts through MPI. Link with an MPI 3 library.
#pragma once

#include <mpi.h>

#include <cstddef>

#include "lockstep/communicator.hpp"

namespace lockstep::detail {
class host_device;
}  // namespace lockstep::detail

namespace lockstep::mpi {

/// Only a template argument, as in `data_parallel<transport>`.
struct transport {
  using device_type = detail::host_device;
  using stream_type = detail::no_stream;
};

using communicator = lockstep::communicator<transport>;

struct options {
  /// The job's ranks, in the job's order. It stays the caller's: lockstep talks on a duplicate.
  MPI_Comm communicator = MPI_COMM_WORLD;
  /// Move buckets on a thread of their own during backward, if MPI grants MPI_THREAD_MULTIPLE.
  bool progress_thread = true;
  /// Larger transfers are cut into messages of this size, from 1 to INT_MAX. The same on every rank.
  std::size_t largest_message_bytes = std::size_t{1} << 30U;
};

/// Every rank of the job must call it, and it blocks until all have. If the program has not initialised MPI, this
/// does, and the job finalizes MPI when it ends without a fault. A job of one rank does not touch MPI. It fails the job
/// if MPI's ranks are not the job's. Two threads that use communicators at once need MPI_THREAD_MULTIPLE, and fail the
/// job without it.
communicator connect(job& member, const options& chosen = {});

/// Lets the ranks of an mpirun job on several hosts find each other without MASTER_ADDR. `connect` does so itself;
/// call this before `cuda::connect`. Every rank must call it, and it blocks. In any other job it does nothing.
void meet(job& member, MPI_Comm ranks = MPI_COMM_WORLD);

}  // namespace lockstep::mpi

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/mpi.ipp"
#endif
