// The 8-bit wire's format, and the rules of rounding that every device follows.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/slice.hpp"

namespace lockstep::detail {

/// Each element is `scale` times its code. Each kind of device keeps the codes in the order that suits it.
/// Every slice of a list begins a block of its own, so that a tensor is never rounded by another's scale.
struct int8_block {
  static constexpr std::size_t length = 256;

  std::int8_t codes[length];  // NOLINT(*-avoid-c-arrays): std::array is not device code without a compiler flag
  float scale;
};

constexpr std::size_t int8_blocks_for(std::size_t count) noexcept {
  return divide_rounding_up(count, int8_block::length);
}

/// The bits of a float without its sign. They order as the magnitudes do, with NaN above all.
inline constexpr std::uint32_t magnitude_mask = 0x7fffffffU;

/// The scale at which the `largest` magnitude gets code 127, or NaN if that is not finite. It has 16 significant bits,
/// so its product with a code is exact, and it is never denormal, which some programs flush to zero.
LOCKSTEP_DETAIL_HOST_DEVICE inline float int8_scale_for(std::uint32_t largest) noexcept {
  constexpr std::uint32_t infinity = 0x7f800000U;
  constexpr std::uint32_t not_a_number = 0x7fc00000U;
  constexpr std::uint32_t least_normal = 0x00800000U;
  const std::uint32_t scale = bit_cast<std::uint32_t>(bit_cast<float>(largest) * (1.0F / 127)) & ~0xffU;
  return bit_cast<float>(opaque(largest >= infinity ? not_a_number : scale < least_normal ? least_normal : scale));
}

/// What `quantise` and `dequantise` add up for a list of slices, in fp32 and in this order. Every pointer is to the
/// device's memory.
struct int8_terms {
  /// Times the slices themselves. Null or 0 leaves them out, whatever they hold.
  const double* own_scale = nullptr;

  /// Runs of floats, each with the slices' elements one after the other.
  const float* plain = nullptr;
  std::size_t plain_terms = 0;
  std::size_t plain_stride = 0;

  /// Runs of blocks.
  const int8_block* coded = nullptr;
  std::size_t coded_terms = 0;
  std::size_t coded_stride = 0;
};

/// What `quantise` has rounded away so far: a float for each code. It is added to the next sum that is not exactly
/// zero, so that an element without a gradient stays without one.
struct carried_error {
  float* values = nullptr;
  const std::uint32_t* is_void = nullptr;  ///< Where this is not 0, the values count as zeros, whatever they hold.
};

}  // namespace lockstep::detail
