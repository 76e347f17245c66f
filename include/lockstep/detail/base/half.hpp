// Conversions between the bits of 32-bit and 16-bit floats.
#pragma once

#include <cstdint>

namespace lockstep::detail {

// These use integer arithmetic, so flush-to-zero and -Ofast cannot change them.

constexpr std::uint32_t shift_rounding_to_even(std::uint32_t value, std::uint32_t places) noexcept {
  return (value + (1U << (places - 1)) - 1 + ((value >> places) & 1U)) >> places;
}

constexpr std::uint16_t narrow_to_f16(std::uint32_t bits) noexcept {
  const std::uint32_t sign = (bits >> 16U) & 0x8000U;
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  std::uint32_t result = 0;
  if (magnitude > 0x7f800000U) {
    result = 0x7e00U | ((magnitude >> 13U) & 0x3ffU);
  } else if (magnitude >= 0x47800000U) {
    result = 0x7c00U;
  } else if (magnitude >= 0x38800000U) {
    result = shift_rounding_to_even(magnitude - 0x38000000U, 13);
  } else if (magnitude >= 0x33000000U) {
    result = shift_rounding_to_even((magnitude & 0x7fffffU) | 0x800000U, 126 - (magnitude >> 23U));
  }
  return static_cast<std::uint16_t>(sign | result);
}

constexpr std::uint32_t widen_f16(std::uint32_t bits) noexcept {
  const std::uint32_t sign = (bits & 0x8000U) << 16U;
  std::uint32_t magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00U) return sign | 0x7f800000U | (magnitude << 13U);
  if (magnitude == 0) return sign;
  std::uint32_t bias = 0x38000000U;
  for (; magnitude < 0x400U; magnitude <<= 1U) bias -= 0x800000U;
  return sign | ((magnitude << 13U) + bias);
}

constexpr std::uint16_t narrow_to_bf16(std::uint32_t bits) noexcept {
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return static_cast<std::uint16_t>(is_nan ? (bits >> 16U) | 0x40U : shift_rounding_to_even(bits, 16));
}

}  // namespace lockstep::detail
