// Asks for data before a loop needs it, where it lies in memory or in another core's cache.
#pragma once

#include <cstddef>

#include "lockstep/detail/device/host/portable.hpp"

namespace lockstep::detail {

inline constexpr std::size_t cache_line_bytes = 64;

/// A page, since processors do not look beyond one by themselves.
inline constexpr std::size_t prefetch_distance = 4096;

/// Asks for all of it at once, which a loop that also computes would do only a few lines at a time.
__attribute__((always_inline)) inline void prefetch_start(const void* data, std::size_t bytes) noexcept {
  for (std::size_t at = 0; at < bytes; at += cache_line_bytes) __builtin_prefetch(advance(data, at));
}

/// For a loop that is `at` of `bytes`, and takes `Step` at a time. It stops at the end, where lines may begin that
/// another core is writing.
template <std::size_t Step>
__attribute__((always_inline)) inline void prefetch_ahead(const void* data, std::size_t at,
                                                          std::size_t bytes) noexcept {
  constexpr int into_second_level = 2;
  if (at + prefetch_distance >= bytes) return;
  for (std::size_t line = 0; line < Step; line += cache_line_bytes) {
    __builtin_prefetch(advance(data, at + prefetch_distance + line), 0, into_second_level);
  }
}

}  // namespace lockstep::detail
