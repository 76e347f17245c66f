// One fresh seed for the whole job.
#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>

#include "lockstep/communicator.hpp"
#include "lockstep/seed.hpp"

namespace lockstep {

/// A seed that differs from run to run, and is the same on all ranks. Every rank must call it, and it blocks.
template <class Transport>
std::uint64_t shared_seed(const communicator<Transport>& world, detail::call_site site = detail::call_site::here()) {
  const auto now = static_cast<std::uint64_t>(std::chrono::system_clock::now().time_since_epoch().count());
  return world.broadcast_value(derive_seed(now, static_cast<std::uint64_t>(::getpid())), global_rank(0),
                               {site.file, site.line});
}

}  // namespace lockstep
