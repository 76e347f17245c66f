// Turns a weight file's elements into those of another dtype. It tests bits, so that -Ofast cannot drop a test.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <type_traits>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/dtypes.hpp"
#include "lockstep/detail/checkpoint/tensor_form.hpp"

namespace lockstep::detail {

/// Rounds towards zero and sets the last bit if any were lost. Rounding that to 16 bits is as good as rounding once.
inline float narrow_to_odd(double value) noexcept {
  const auto nearest = static_cast<float>(value);
  const std::uint64_t magnitude = bit_cast<std::uint64_t>(value) << 1U;
  const std::uint64_t rounded = bit_cast<std::uint64_t>(static_cast<double>(nearest)) << 1U;
  if (rounded == magnitude || magnitude > std::uint64_t{0x7ff} << 53U) return nearest;
  return bit_cast<float>((bit_cast<std::uint32_t>(nearest) - (rounded > magnitude ? 1U : 0U)) | 1U);
}

template <class To, class From>
To convert_float(From value) noexcept {
  if constexpr (!std::is_same_v<From, double>) {
    return static_cast<To>(static_cast<float>(value));
  } else if constexpr (sizeof(To) == 2) {
    return To(narrow_to_odd(value));
  } else {
    return static_cast<To>(value);
  }
}

inline double float_at(const std::byte* element, dtype type) noexcept {
  return visit_floating(
      type, [&](auto tag) { return convert_float<double>(load_unaligned<typename decltype(tag)::type>(element)); });
}

inline bool is_infinite(const std::byte* element, dtype type) noexcept {
  switch (type) {
    case dtype::f64: return load_unaligned<std::uint64_t>(element) << 1U == std::uint64_t{0x7ff} << 53U;
    case dtype::f32: return (load_unaligned<std::uint32_t>(element) & 0x7fffffffU) == 0x7f800000U;
    default: return (load_unaligned<std::uint16_t>(element) & 0x7fffU) == (type == dtype::f16 ? 0x7c00U : 0x7f80U);
  }
}

/// Floats become floats of any width, rounded to nearest even. Booleans become 0 and 1 of any dtype.
class weight_conversion {
 public:
  /// Empty if there is no way from the one to the other.
  static std::optional<weight_conversion> between(const tensor_form& stored, dtype to) {
    const std::optional<dtype> from = stored.known_type();
    const bool converts = from ? *from == to || (is_floating(*from) && is_floating(to)) : stored.type == boolean_name;
    if (!converts) return {};
    return weight_conversion(from, to);
  }

  bool keeps_bits() const noexcept { return from_ == to_; }
  bool can_overflow() const noexcept {
    return from_ && !keeps_bits() && *from_ != dtype::f16 && size_of(to_) <= size_of(*from_);
  }

  void apply(const std::byte* from, std::byte* to, std::size_t count) const noexcept {
    if (!from_) return widen_booleans(from, to, count);
    visit_floating(*from_, [&](auto from_tag) {
      visit_floating(to_, [&](auto to_tag) {
        using source = typename decltype(from_tag)::type;
        using target = typename decltype(to_tag)::type;
        for (std::size_t i = 0; i < count; ++i) {
          store_unaligned(to + i * sizeof(target),
                          convert_float<target>(load_unaligned<source>(from + i * sizeof(source))));
        }
      });
    });
  }

  struct overflow {
    std::size_t index;
    double value;
  };

  /// The first finite element that `apply` made infinite.
  std::optional<overflow> find_overflow(const std::byte* from, const std::byte* to, std::size_t count) const noexcept {
    for (std::size_t i = 0; from_ && i < count; ++i) {
      if (!is_infinite(to + i * size_of(to_), to_)) continue;
      const std::byte* const source = from + i * size_of(*from_);
      if (!is_infinite(source, *from_)) return overflow{i, float_at(source, *from_)};
    }
    return {};
  }

 private:
  weight_conversion(std::optional<dtype> from, dtype to) noexcept : from_(from), to_(to) {}

  void widen_booleans(const std::byte* from, std::byte* to, std::size_t count) const noexcept {
    std::uint64_t one = 1;  // The format is little-endian, as are the machines that lockstep runs on.
    if (is_floating(to_)) {
      visit_floating(to_, [&](auto tag) { store_unaligned(&one, convert_float<typename decltype(tag)::type>(1.0F)); });
    }
    const std::size_t width = size_of(to_);
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t bits = from[i] == std::byte{0} ? 0 : one;
      std::memcpy(to + i * width, &bits, width);
    }
  }

  std::optional<dtype> from_;  ///< Empty for booleans.
  dtype to_;
};

}  // namespace lockstep::detail
