// Seeds that are unrelated to each other, and one that all ranks share.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <ctime>

#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/detail/base/hash.hpp"
#include "lockstep/rank.hpp"

namespace lockstep {

template <class Transport>
class communicator;

/// A seed for one use of `seed`. Key it by the rank for dropout that differs between ranks, or by the
/// step and the leaf for dropout that does not depend on the world size. The result never changes
/// between releases. No communication.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t key, std::uint64_t second_key = 0) noexcept {
  return detail::fold(detail::fold(seed, key), second_key);
}

/// A seed that differs from run to run, and is the same on all ranks. Every rank must call it, and it blocks.
template <class Transport>
std::uint64_t shared_seed(const communicator<Transport>& world, detail::call_site site = detail::call_site::here()) {
  timespec now{};
  ::clock_gettime(CLOCK_REALTIME, &now);
  const std::uint64_t own = derive_seed(static_cast<std::uint64_t>(now.tv_sec), static_cast<std::uint64_t>(now.tv_nsec),
                                        static_cast<std::uint64_t>(::getpid()));
  return world.broadcast_value(own, global_rank(0), {site.file, site.line});
}

}  // namespace lockstep
