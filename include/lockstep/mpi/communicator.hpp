// Connects CPU ranks on any number of hosts through MPI. Link with an MPI 3 library.
#pragma once

#include "lockstep/communicator.hpp"
#include "lockstep/detail/transport/mpi/transport.hpp"

namespace lockstep::mpi {

/// Only a template argument, as in `data_parallel<transport>`.
using transport = detail::mpi_transport;
using communicator = lockstep::communicator<transport>;

/// Every rank must call it, and it blocks until all have. If the program has not initialised MPI, this does, and
/// the job finalizes MPI when it ends without a fault. A job of one rank does not touch MPI.
inline communicator connect(job& member, const options& chosen = {}) { return communicator(member, chosen); }

/// Lets the ranks of an mpirun job on several hosts find each other without MASTER_ADDR. `connect` does so itself;
/// call this before `cuda::connect`. Every rank must call it, and it blocks. In any other job it does nothing.
inline void meet(job& member, MPI_Comm ranks = MPI_COMM_WORLD) {
  detail::job_state& state = detail::state_of(member);
  if (!state.has_met()) detail::join_mpi(state, ranks);
}

}  // namespace lockstep::mpi
