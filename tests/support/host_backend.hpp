// The shared-memory backends of the common suites. A backend has `max_ranks`, and a `run(ranks, body)`
// that calls `body(world)` on each rank and rethrows the first failure.
#pragma once

#include <cstdlib>
#include <functional>

#include "lockstep/host.hpp"
#include "support/ranks.hpp"

namespace test {

/// Ranks are threads; but under a launcher they are its processes, and only that world size runs.
struct shared_memory {
  static constexpr int max_ranks = 5;

  static void run(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
    const auto connect_and_run = [&](lockstep::job& job) {
      auto world = lockstep::host::connect(job);
      body(world);
    };
    if (std::getenv("WORLD_SIZE") == nullptr) return on_threads(ranks, connect_and_run);
    static lockstep::job job;
    if (ranks == job.size()) connect_and_run(job);
  }
};

/// Takes the path of transports that need a flat buffer, such as MPI.
struct unfused_transport : lockstep::detail::shm_transport {
  using shm_transport::shm_transport;
  static constexpr bool reduces_slices = false;
};

struct packed_buckets {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::communicator<unfused_transport>&)>& body) {
    on_threads(ranks, [&](lockstep::job& job) {
      // So that this backend also covers the progress thread.
      lockstep::detail::state_of(job).spare_cores = 1;
      lockstep::communicator<unfused_transport> world(job);
      body(world);
    });
  }
};

}  // namespace test
