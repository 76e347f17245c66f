// The shared-memory backends of the common suites. A backend has `max_ranks`, and a `run(ranks, body)`
// that calls `body(world)` on each rank and rethrows the first failure.
#pragma once

#include <cstdlib>
#include <functional>

#include "lockstep/detail/transport/shm/transport.hpp"
#include "lockstep/host.hpp"
#include "support/in_group.hpp"
#include "support/networks.hpp"
#include "support/on_processes.hpp"

namespace test {

/// Ranks are threads, or under a launcher its processes, of which there must be `max_ranks`. In a program that links
/// support/networks.cpp they play the hosts of TEST_HOSTS, on a network in memory or, with TEST_UCX, through UCX.
struct shared_memory {
  static constexpr int max_ranks = 5;

  static void run(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
    std::function<lockstep::host::communicator(lockstep::job&)> connect = lockstep::host::connect;
#ifdef TEST_HAS_NETWORKS
    if (const char* const hosts = std::getenv("TEST_HOSTS")) {
      if (std::getenv("TEST_UCX") == nullptr) {
        on_played_hosts(job_size_for(ranks), hosts, [&](auto& world) { run_in(world, ranks, body); });
        return;
      }
      connect = [hosts](lockstep::job& job) { return connect_through_ucx(job, hosts); };
    }
#endif
    const auto connect_and_run = [&](lockstep::job& job) { run_in(connect(job), ranks, body); };
    if (std::getenv("WORLD_SIZE") == nullptr) return on_threads(job_size_for(ranks), connect_and_run);
    if (ranks <= max_ranks) on_processes(job_size_for(ranks), connect_and_run);
  }
};

/// Takes the path of transports that need a flat buffer, such as NCCL.
class unfused_transport final : public lockstep::detail::shm_transport {
 public:
  using shm_transport::shm_transport;
  lockstep::detail::fused_collectives* fused() noexcept override { return nullptr; }
};

/// A communicator that has a progress thread, whether or not there is a core to spare.
template <class Transport = lockstep::detail::shm_transport>
lockstep::host::communicator connect_with_progress_thread(lockstep::job& job) {
  return lockstep::detail::connect_job<lockstep::host::transport>(
      job, [](lockstep::detail::group& members) { return std::make_unique<Transport>(members, true); });
}

struct packed_buckets {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::host::communicator&)>& body) {
    on_threads(ranks, [&](lockstep::job& job) {
      auto world = connect_with_progress_thread<unfused_transport>(job);
      body(world);
    });
  }
};

}  // namespace test
