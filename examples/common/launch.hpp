// Chooses the device, the number of ranks and the transport, and starts a trainer on them.
#pragma once

#include <functional>

#include "common/options.hpp"
#include "lockstep/lockstep.hpp"

namespace trainer {

/// A trainer's body on each transport. Leave empty those that were not built.
struct backends {
  std::function<void(lockstep::job&)> host;
  std::function<void(lockstep::job&)> mpi;  ///< For CPU ranks on several hosts.
  std::function<void(lockstep::job&)> cuda;
};

/// Parses the flags, calls `check` (which may throw, or adjust the options), and runs the right backend on every rank.
/// Returns the exit status.
int launch(int argc, char** argv, command_line& flags, options& shared, const backends& built,
           const std::function<void()>& check = {});

}  // namespace trainer
