// Connects CPU ranks that MPI did not start.
#pragma once

#include "lockstep/lockstep.hpp"
#ifdef TRAINER_HAS_UCX
#include "lockstep/ucx/communicator.hpp"
#endif

namespace trainer {

/// Every rank must call it. Without UCX, it refuses a job on several hosts and says what is missing.
inline auto connect_cpus(lockstep::job& job) {
#ifdef TRAINER_HAS_UCX
  return lockstep::ucx::connect(job);
#else
  return lockstep::host::connect(job);
#endif
}

}  // namespace trainer
