// Seeds that are unrelated to each other, and the same on every run.
#pragma once

#include <cstdint>

#include "lockstep/detail/base/hash.hpp"

namespace lockstep {

/// A seed for one use of `seed`. Key it by the rank for dropout that differs between ranks, or by the
/// step and the leaf for dropout that does not depend on the world size. The result never changes
/// between releases. No communication.
constexpr std::uint64_t derive_seed(std::uint64_t seed, std::uint64_t key, std::uint64_t second_key = 0) noexcept {
  return detail::fold(detail::fold(seed, key), second_key);
}

}  // namespace lockstep
