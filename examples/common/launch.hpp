// Chooses the device, the number of ranks and the transport, and starts a trainer on them.
#pragma once

#include <functional>
#include <memory>

#include "common/options.hpp"
#include "lockstep/lockstep.hpp"

namespace trainer {

/// A trainer's body on each transport. Each returns the exit status. Leave empty those that were not built.
struct backends {
  std::function<int(lockstep::job&)> host;  ///< For CPU ranks, on several hosts too if it is built with UCX.
  std::function<int(lockstep::job&)> mpi;   ///< For CPU ranks on several hosts that MPI has started.
  std::function<int(lockstep::job&)> cuda;
  const char* cuda_needs = "nvcc and NCCL";
};

/// Parses the flags, calls `check` (which may throw, or adjust the options), and runs the right backend on every rank.
/// Returns the exit status.
int launch(int argc, char** argv, command_line& flags, options& shared, const backends& built,
           const std::function<void()>& check = {});

/// Fails the job, naming the flag and the rank, if hosts were started with different flags. Every rank must call it.
template <class Transport>
void require_same_flags(const lockstep::communicator<Transport>& world, const options& shared) {
  for (const auto& [name, value] : shared.agreed_flags) world.require_same(name, value);
  if (!world.job().can_survive()) return;
  // Any rank may become rank 0.
  world.require_same("--init, under --min-ranks,", shared.init.empty() ? "left out" : "given");
  world.require_same("--save, under --min-ranks,", shared.save.empty() ? "left out" : "given");
}

/// What `load` gives. In a job that can go on without a rank it is kept, so that the next job need not load it again.
template <class Load>
auto load_once(const lockstep::job& job, const Load& load) {
  using loaded = const decltype(load());
  if (!job.can_survive()) return std::make_shared<loaded>(load());
  static const auto kept = std::make_shared<loaded>(load());
  return kept;
}

}  // namespace trainer
