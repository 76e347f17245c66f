// Adds doubles without rounding, as one long fixed-point integer. The total then does not depend on
// the order of the terms, nor on how they were dealt to the ranks, nor on -Ofast.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/bits.hpp"

namespace lockstep::detail {

/// Its words may be added to another's element by element, as an all-reduce does, for up to 2^30 of them.
struct exact_sum {
  // 32 bits a word, from 2^-1074 up, with room for 2^64 of the largest double.
  static constexpr std::size_t digits = 68;
  static constexpr std::size_t positive_infinities = digits;
  static constexpr std::size_t negative_infinities = digits + 1;

  std::array<std::int64_t, digits + 2> words{};

  void add(const double& term) noexcept {
    const auto bits = opaque(bit_cast<std::uint64_t>(term));
    const bool negative = bits >> 63U != 0;
    const std::uint64_t exponent = bits >> 52U & 0x7ffU;
    const std::uint64_t fraction = bits & ((std::uint64_t{1} << 52U) - 1);
    if (exponent == 0x7ffU) {
      // A NaN counts as both, since that is what their sum is.
      if (!negative || fraction != 0) words[positive_infinities] = 1;
      if (negative || fraction != 0) words[negative_infinities] = 1;
      return;
    }
    const std::uint64_t mantissa = exponent == 0 ? fraction : fraction | std::uint64_t{1} << 52U;
    const std::uint64_t place = exponent == 0 ? 0 : exponent - 1;
    const std::uint64_t upper = mantissa >> (32 - place % 32);
    std::size_t word = place / 32;
    for (const std::uint64_t part : {mantissa << place % 32 & digit_mask, upper & digit_mask, upper >> 32U}) {
      words[word++] += negative ? -static_cast<std::int64_t>(part) : static_cast<std::int64_t>(part);
    }
    // Words stay within 2^32 either side of 0, so no count of terms can overflow them.
    for (std::size_t i = place / 32; i + 1 < digits && (i < word || words[i] / base != 0); ++i) {
      words[i + 1] += words[i] / base;
      words[i] %= base;
    }
  }

  /// Rounded to nearest.
  double value() const noexcept {
    if (words[positive_infinities] != 0 || words[negative_infinities] != 0) {
      const std::uint64_t sign = words[positive_infinities] == 0 ? std::uint64_t{1} << 63U : 0;
      const bool is_nan = words[positive_infinities] != 0 && words[negative_infinities] != 0;
      return bit_cast<double>(opaque<std::uint64_t>(is_nan ? 0x7ff8000000000000U : sign | 0x7ff0000000000000U));
    }
    const bool negative = carried(1)[digits - 1] < 0;
    const auto magnitude = carried(negative ? -1 : 1);
    std::size_t top = digits - 1;
    while (top > 2 && magnitude[top] == 0) --top;
    // Three words hold more than a double's 53 bits; whatever is below them only breaks ties.
    __extension__ unsigned __int128 leading = 0;
    for (std::size_t i = 0; i < 3; ++i) leading = leading << 32U | static_cast<std::uint64_t>(magnitude[top - i]);
    for (std::size_t i = 0; i + 2 < top; ++i) leading |= magnitude[i] != 0 ? 1U : 0U;
    const double result = std::ldexp(static_cast<double>(leading), 32 * static_cast<int>(top - 2) - 1074);
    return negative ? -result : result;
  }

 private:
  static constexpr std::int64_t base = std::int64_t{1} << 32U;
  static constexpr std::uint64_t digit_mask = 0xffffffffU;

  /// `sign` times the sum, with every word but the last in [0, 2^32).
  std::array<std::int64_t, digits> carried(std::int64_t sign) const noexcept {
    std::array<std::int64_t, digits> result{};
    std::int64_t carry = 0;
    for (std::size_t i = 0; i < digits; ++i) {
      const std::int64_t total = sign * words[i] + carry;
      result[i] = i + 1 == digits ? total : total & (base - 1);
      carry = (total - result[i]) / base;
    }
    return result;
  }
};

}  // namespace lockstep::detail
