// Small non-cryptographic hashes. Sample orders and seeds derive from them, so they never change.
#pragma once

#include <cstdint>
#include <string_view>

#include "lockstep/detail/base/attributes.hpp"

namespace lockstep::detail {

/// A bijection of 64 bits with full avalanche, using the constants of SplitMix64's finaliser.
LOCKSTEP_DETAIL_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t x) noexcept {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

/// Folds a value into a running hash. The order of values matters.
LOCKSTEP_DETAIL_HOST_DEVICE constexpr std::uint64_t fold(std::uint64_t hash, std::uint64_t value) noexcept {
  return mix(mix(hash + 0x9e3779b97f4a7c15U) ^ value);
}

constexpr std::uint64_t fold_text(std::uint64_t hash, std::string_view text) noexcept {
  for (const char letter : text) hash = (hash ^ static_cast<unsigned char>(letter)) * 0x100000001b3U;
  return fold(hash, text.size());
}

}  // namespace lockstep::detail
