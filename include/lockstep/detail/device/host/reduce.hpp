// Reduces, converts and measures host memory at any alignment, on the fastest path that the processor has.
#pragma once

#include <algorithm>
#include <array>
#include <cstring>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/device/host/avx2.hpp"
#include "lockstep/detail/device/host/avx512.hpp"
#include "lockstep/detail/device/host/portable.hpp"

namespace lockstep::detail {

/// Null where the processor has none.
inline const vector_loops* fastest_loops() noexcept {
#ifdef __x86_64__
  if (avx512::available() && avx512::keeps_its_clock()) return &avx512::loops;
  if (avx2::available()) return &avx2::loops;
#endif
  return nullptr;
}

/// How many of `count` elements the vector loops take: whole strides, or none on this processor or for fp64.
inline std::size_t vector_share(std::size_t count, dtype type) noexcept {
  const vector_loops* const loops = fastest_loops();
  return loops != nullptr && type != dtype::f64 ? count & ~(loops->stride - 1) : 0;
}

/// The same for the bytes of a copy.
inline std::size_t vector_share_of_copy(std::size_t bytes) noexcept {
  return bytes >= 256 && fastest_loops() != nullptr ? bytes - bytes % cache_line_bytes : 0;
}

/// memcpy that accepts an empty or identical range.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) noexcept {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

/// For pieces that fit the cache. At these sizes glibc's memcpy uses `rep movsb`, which on AMD
/// processors is ten times slower at some distances between the two addresses. `cold` is as in `reduce_source`.
inline void copy_in_cache(void* to, const void* from, std::size_t bytes, bool cold = false) noexcept {
  const std::size_t done = vector_share_of_copy(bytes);
  if (done != 0) fastest_loops()->copy(advance(to, 0), advance(from, 0), done, cold);
  copy_bytes(advance(to, done), advance(from, done), bytes - done);
}

/// Copies `from` to `to`, and `refill` into its place, in one pass over `from`. The three do not overlap.
/// `cold` says it of `refill`.
inline void copy_and_refill(void* to, void* from, const void* refill, std::size_t bytes, bool cold) noexcept {
  const std::size_t done = vector_share_of_copy(bytes);
  if (done != 0) fastest_loops()->copy_and_refill(advance(to, 0), advance(from, 0), advance(refill, 0), done, cold);
  copy_bytes(advance(to, done), advance(from, done), bytes - done);
  copy_bytes(advance(from, done), advance(refill, done), bytes - done);
}

/// Reduces the sources, in their order, into every target; a target may be one of the sources. Half
/// types are summed in fp32 and rounded once. With `check`, returns whether a floating sum or mean is
/// infinite or NaN as stored.
inline bool reduce_elements(span<const reduce_source> sources, span<void* const> targets, std::size_t count, dtype type,
                            reduce_op op, bool check = false) noexcept {
  if (count == 0) return false;
  weighted_sum work{sources, targets, count};
  if (!is_floating(type) || op == reduce_op::min || op == reduce_op::max) {
    portable::reduce_exactly(work, type, op);
    return false;
  }
  if (std::all_of(sources.begin(), sources.end(), [](const reduce_source& source) { return source.scale == 0; })) {
    for (void* target : targets) std::memset(target, 0, count * size_of(type));
    return false;
  }
  if (op == reduce_op::mean) {
    // Scaling each term by a power of two changes no digit, and keeps the sum from overflowing.
    work.divisor = static_cast<double>(sources.size());
    for (; work.divisor > 1; work.divisor /= 2) work.factor /= 2;
  }
  if (type == dtype::f64) return portable::sum<double>(work, type) && check;
  weighted_sum strides = work;
  strides.count = vector_share(count, type);
  bool non_finite = strides.count != 0 && fastest_loops()->sum(strides, type);
  if (strides.count != count) non_finite |= portable::sum<float>(work, type, strides.count);
  return non_finite && check;
}

inline bool any_non_finite(const slice& values) noexcept {
  if (!is_floating(values.type)) return false;
  const std::size_t done = vector_share(values.count, values.type);
  if (done != 0 && fastest_loops()->any_non_finite(values.part(0, done))) return true;
  return portable::any_non_finite(values.part(done, values.count - done));
}

/// Null data or a scale of 0 reads as zeros; the same dtype at a scale of 1 is copied bit for bit.
/// With `check`, returns whether a stored result is infinite or NaN.
inline bool convert_elements(const conversion& work, bool check = false) noexcept {
  const std::size_t count = work.to.count;
  if (count == 0) return false;
  if (work.from.data == nullptr || work.scale == 0) {
    if (!work.add) std::memset(work.to.data, 0, work.to.bytes());
    return check && work.add && any_non_finite(work.to);
  }
  const bool is_copy = work.from.type == work.to.type && work.scale == 1 && !work.add;
  if (is_copy) {
    // In pieces, so that the check reads what the copy left in the cache.
    const std::size_t piece = check ? 8192 : count;
    bool non_finite = false;
    for (std::size_t first = 0; first < count; first += piece) {
      const slice out = work.to.part(first, std::min(piece, count - first));
      copy_bytes(out.data, work.from.at(first), out.bytes());
      non_finite = non_finite || (check && any_non_finite(out));
    }
    return non_finite;
  }
  if (work.from.type == dtype::f64 || work.to.type == dtype::f64) return portable::convert<double>(work) && check;
  const auto part = [&](std::size_t first, std::size_t length) {
    return conversion{work.from.part(first, length), work.to.part(first, length), work.scale, work.add};
  };
  const std::size_t done = vector_share(count, work.to.type);
  bool non_finite = done != 0 && fastest_loops()->convert(part(0, done));
  non_finite |= portable::convert<float>(part(done, count - done));
  return non_finite && check;
}

/// In fp64, and in an order that depends only on the counts.
inline double sum_of_squares(slice_list slices) noexcept {
  portable::square_sums sums{};
  for (const slice& values : slices) {
    if (values.data == nullptr) continue;
    const std::size_t done = vector_share(values.count, values.type);
    if (done != 0) fastest_loops()->add_squares(values.part(0, done), sums);
    portable::add_squares(values.part(done, values.count - done), sums);
  }
  double total = 0;
  for (const double lane : sums) total += lane;
  return total;
}

/// A hash of a slice's bytes at the speed of memory. A change to any one word always changes it.
inline std::uint64_t checksum_of(const slice& values) noexcept {
  const auto absorb = [](std::uint64_t lane, const std::byte* word) {
    const std::uint64_t product = (lane ^ load_unaligned<std::uint64_t>(word)) * 0x9e3779b97f4a7c15U;
    return product << 29U | product >> 35U;
  };
  std::array<std::uint64_t, 4> lanes{1, 2, 3, 4};
  const auto absorb_row = [&](const std::byte* row) {
    lanes = {absorb(lanes[0], row), absorb(lanes[1], row + 8), absorb(lanes[2], row + 16), absorb(lanes[3], row + 24)};
  };
  const std::size_t bytes = values.data == nullptr ? 0 : values.bytes();
  const std::size_t whole = bytes - bytes % sizeof lanes;
  for (std::size_t at = 0; at < whole; at += sizeof lanes) absorb_row(advance(values.data, at));
  std::array<std::byte, sizeof lanes> tail{};
  copy_bytes(tail.data(), advance(values.data, whole), bytes - whole);
  absorb_row(tail.data());
  return fold(fold(fold(fold(bytes, lanes[0]), lanes[1]), lanes[2]), lanes[3]);
}

}  // namespace lockstep::detail
