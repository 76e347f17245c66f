// The arithmetic of the host, in plain C++: the path for fp64, for integers, and for processors without AVX2.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "lockstep/detail/base/slice.hpp"

namespace lockstep::detail {

/// One term of a reduction. A scale of 0 leaves it out, whatever it holds.
struct reduce_source {
  const void* data = nullptr;
  double scale = 1;
  bool cold = false;  ///< Probably not in this core's cache. Prefetching speeds such data up, and slows other data.
};

/// targets[t][i] = (sum over s of factor * scale[s] * sources[s][i]) / divisor. A target may be a source.
struct weighted_sum {
  span<const reduce_source> sources;
  span<void* const> targets;
  std::size_t count = 0;
  double factor = 1;
  double divisor = 1;
};

/// to[i] = from[i] * scale, plus to[i] if `add`. The two may be the same memory.
struct conversion {
  slice from;
  slice to;
  double scale = 1;
  bool add = false;
};

inline const std::byte* advance(const void* data, std::size_t bytes) noexcept {
  return static_cast<const std::byte*>(data) + bytes;
}
inline std::byte* advance(void* data, std::size_t bytes) noexcept { return static_cast<std::byte*>(data) + bytes; }

namespace portable {

// Work goes in blocks of a fixed length, which compilers vectorise even at -O2.
inline constexpr std::size_t block_length = 64;

template <class T>
using block = std::array<T, block_length>;

template <class T>
block<T> load_block(const void* data, std::size_t first, std::size_t length) noexcept {
  block<T> values;
  if (length == block_length) {
    std::memcpy(values.data(), advance(data, first * sizeof(T)), sizeof values);
  } else {
    values = {};
    std::memcpy(values.data(), advance(data, first * sizeof(T)), length * sizeof(T));
  }
  return values;
}

template <class T>
using bits_of =
    std::conditional_t<sizeof(T) == 8, std::uint64_t, std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint16_t>>;

constexpr std::uint64_t infinity_bits(dtype type) noexcept {
  switch (type) {
    case dtype::f64: return 0x7ff0000000000000U;
    case dtype::f32: return 0x7f800000U;
    case dtype::f16: return 0x7c00U;
    default: return 0x7f80U;
  }
}

inline bool any_non_finite(const slice& values) noexcept {
  return visit_floating(values.type, [&](auto tag) {
    using bits = bits_of<typename decltype(tag)::type>;
    const auto infinity = static_cast<bits>(infinity_bits(values.type));
    bool found = false;
    for (std::size_t i = 0; i < values.count; ++i) {
      found |= (load_unaligned<bits>(advance(values.data, i * sizeof(bits))) & infinity) == infinity;
    }
    return found;
  });
}

/// Reads up to a block of any floating dtype as `Wide`, padded with zeros.
template <class Wide>
block<Wide> widen(const slice& values) noexcept {
  block<Wide> wide{};
  visit_floating(values.type, [&](auto tag) {
    using stored = typename decltype(tag)::type;
    if constexpr (std::is_same_v<stored, Wide>) {
      std::memcpy(wide.data(), values.data, values.count * sizeof(Wide));
    } else {
      using middle = std::conditional_t<std::is_same_v<stored, double>, double, float>;
      for (std::size_t i = 0; i < values.count; ++i) {
        wide[i] =
            static_cast<Wide>(static_cast<middle>(load_unaligned<stored>(advance(values.data, i * sizeof(stored)))));
      }
    }
  });
  return wide;
}

template <class Wide>
void narrow(const block<Wide>& wide, const slice& out) noexcept {
  visit_floating(out.type, [&](auto tag) {
    using stored = typename decltype(tag)::type;
    if constexpr (std::is_same_v<stored, Wide>) {
      std::memcpy(out.data, wide.data(), out.count * sizeof(Wide));
    } else {
      using middle = std::conditional_t<std::is_same_v<stored, double>, double, float>;
      for (std::size_t i = 0; i < out.count; ++i) {
        store_unaligned(advance(out.data, i * sizeof(stored)), static_cast<stored>(static_cast<middle>(wide[i])));
      }
    }
  });
}

/// Rounds each product by itself. Where the target has FMA, the compiler would otherwise fuse it with a later addition.
template <class Wide>
void multiply(block<Wide>& values, Wide scale) noexcept {
  for (Wide& value : values) value *= scale;
  __asm__("" : "+m"(values));
}

/// Sums the elements from `from` on. Returns whether a stored result is infinite or NaN.
template <class Wide>
bool sum(const weighted_sum& work, dtype type, std::size_t from = 0) noexcept {
  bool non_finite = false;
  for (std::size_t first = from; first < work.count; first += block_length) {
    const std::size_t length = std::min(block_length, work.count - first);
    const auto part = [&](const void* data) {
      return slice{const_cast<void*>(data), work.count, type}.part(first, length);
    };
    block<Wide> total;
    total.fill(Wide{-0.0F});
    for (const reduce_source& source : work.sources) {
      if (source.scale == 0) continue;
      block<Wide> values = widen<Wide>(part(source.data));
      multiply(values, static_cast<Wide>(source.scale * work.factor));
      for (std::size_t i = 0; i < block_length; ++i) total[i] += values[i];
    }
    if (work.divisor != 1) {
      for (Wide& value : total) value /= static_cast<Wide>(work.divisor);
    }
    for (void* target : work.targets) narrow(total, part(target));
    non_finite |= portable::any_non_finite(part(work.targets[0]));
  }
  return non_finite;
}

/// Returns whether a stored result is infinite or NaN.
template <class Wide>
bool convert(const conversion& work) noexcept {
  bool non_finite = false;
  for (std::size_t first = 0; first < work.to.count; first += block_length) {
    const slice out = work.to.part(first, std::min(block_length, work.to.count - first));
    block<Wide> values = widen<Wide>(work.from.part(first, out.count));
    multiply(values, static_cast<Wide>(work.scale));
    if (work.add) {
      const block<Wide> held = widen<Wide>(out);
      for (std::size_t i = 0; i < block_length; ++i) values[i] += held[i];
    }
    narrow(values, out);
    non_finite |= portable::any_non_finite(out);
  }
  return non_finite;
}

/// Element i goes to partial sum i modulo this, which fixes the order of additions.
inline constexpr std::size_t square_lanes = 16;
using square_sums = std::array<double, square_lanes>;

inline void add_squares(const slice& values, square_sums& sums) noexcept {
  for (std::size_t first = 0; first < values.count; first += block_length) {
    const block<double> wide = widen<double>(values.part(first, std::min(block_length, values.count - first)));
    for (std::size_t row = 0; row < block_length; row += square_lanes) {
      for (std::size_t lane = 0; lane < square_lanes; ++lane) sums[lane] += wide[row + lane] * wide[row + lane];
    }
  }
}

/// Folds the sources element by element with `combine`.
template <class T, class Combine>
void fold_sources(const weighted_sum& work, Combine combine) noexcept {
  for (std::size_t first = 0; first < work.count; first += block_length) {
    const std::size_t length = std::min(block_length, work.count - first);
    block<T> result = load_block<T>(work.sources[0].data, first, length);
    for (std::size_t s = 1; s < work.sources.size(); ++s) {
      const block<T> values = load_block<T>(work.sources[s].data, first, length);
      for (std::size_t i = 0; i < block_length; ++i) result[i] = combine(result[i], values[i]);
    }
    for (void* target : work.targets)
      std::memcpy(advance(target, first * sizeof(T)), result.data(), length * sizeof(T));
  }
}

/// The least or greatest of numbers of one width, compared by their bits. A NaN wins either way.
template <class Bits>
void extreme(const weighted_sum& work, dtype type, reduce_op op) noexcept {
  constexpr auto sign = static_cast<Bits>(Bits{1} << (8 * sizeof(Bits) - 1));
  const auto reverse = static_cast<Bits>(op == reduce_op::min ? ~Bits{0} : Bits{0});
  if (is_floating(type)) {
    const auto rank_of = [reverse, infinity = static_cast<Bits>(infinity_bits(type))](Bits x) {
      if (static_cast<Bits>(x & ~sign) > infinity) return static_cast<Bits>(~Bits{0});
      return static_cast<Bits>(((x & sign) != 0 ? ~x : x | sign) ^ reverse);
    };
    fold_sources<Bits>(work, [&](Bits a, Bits b) { return rank_of(b) > rank_of(a) ? b : a; });
  } else {
    const auto flip = static_cast<Bits>(reverse ^ (type == integer_dtype(sizeof(Bits), true) ? sign : Bits{0}));
    fold_sources<Bits>(
        work, [flip](Bits a, Bits b) { return static_cast<Bits>(b ^ flip) > static_cast<Bits>(a ^ flip) ? b : a; });
  }
}

/// The sum is taken in 128 bits, so that the mean cannot overflow.
inline void integer_mean(const weighted_sum& work, dtype type) noexcept {
  __extension__ using wide = __int128;
  const std::size_t width = size_of(type);
  const auto unused_bits = static_cast<unsigned>(64 - 8 * width);
  const bool is_signed = type == integer_dtype(width, true);
  for (std::size_t i = 0; i < work.count; ++i) {
    wide total = 0;
    for (const reduce_source& source : work.sources) {
      std::uint64_t bits = 0;
      std::memcpy(&bits, advance(source.data, i * width), width);
      total += is_signed ? wide{static_cast<std::int64_t>(bits << unused_bits) >> unused_bits} : wide{bits};
    }
    const auto mean = static_cast<std::uint64_t>(total / static_cast<wide>(work.sources.size()));
    for (void* target : work.targets) std::memcpy(advance(target, i * width), &mean, width);
  }
}

template <class Bits>
void reduce_bits(const weighted_sum& work, dtype type, reduce_op op) noexcept {
  if (op == reduce_op::sum) {
    fold_sources<Bits>(work, [](Bits a, Bits b) { return static_cast<Bits>(a + b); });
  } else {
    extreme<Bits>(work, type, op);
  }
}

/// Every reduction but the sum and mean of floating types. Scales play no part.
inline void reduce_exactly(const weighted_sum& work, dtype type, reduce_op op) noexcept {
  if (op == reduce_op::mean) return integer_mean(work, type);
  switch (size_of(type)) {
    case 1: return reduce_bits<std::uint8_t>(work, type, op);
    case 2: return reduce_bits<std::uint16_t>(work, type, op);
    case 4: return reduce_bits<std::uint32_t>(work, type, op);
    default: return reduce_bits<std::uint64_t>(work, type, op);
  }
}

}  // namespace portable
}  // namespace lockstep::detail
