// The exact mean of integers, from partial sums. Each value travels as two halves, whose sums cannot overflow.
#pragma once

#include <cstdint>
#include <cstring>
#include <vector>

#include "lockstep/detail/device/host/portable.hpp"

namespace lockstep::detail {

/// The lower 32 bits of each value, then the rest.
inline std::vector<std::int64_t> halves_of(const slice& values) {
  const std::size_t width = size_of(values.type);
  const auto unused_bits = static_cast<unsigned>(64 - 8 * width);
  const bool is_signed = values.type == integer_dtype(width, true);
  std::vector<std::int64_t> halves(2 * values.count);
  for (std::size_t i = 0; i < values.count; ++i) {
    std::uint64_t bits = 0;
    std::memcpy(&bits, values.at(i), width);
    const std::int64_t extended = static_cast<std::int64_t>(bits << unused_bits) >> unused_bits;
    halves[2 * i] = static_cast<std::uint32_t>(is_signed ? static_cast<std::uint64_t>(extended) : bits);
    halves[2 * i + 1] = is_signed ? extended >> 32 : static_cast<std::int64_t>(bits >> 32U);
  }
  return halves;
}

/// From the sums of the halves. It rounds toward zero.
inline void store_means(const std::int64_t* sums, int ranks, const slice& out) noexcept {
  __extension__ using wide = __int128;
  for (std::size_t i = 0; i < out.count; ++i) {
    const auto mean = static_cast<std::uint64_t>((wide{sums[2 * i + 1]} * (wide{1} << 32) + sums[2 * i]) / ranks);
    std::memcpy(out.at(i), &mean, size_of(out.type));
  }
}

}  // namespace lockstep::detail
