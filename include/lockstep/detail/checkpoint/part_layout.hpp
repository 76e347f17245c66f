// Where a rank's part lies within a whole tensor, and how parts cut for one world size fill those cut for another.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>

#include "lockstep/detail/base/hash.hpp"

namespace lockstep::detail {

/// `runs` runs of `length` elements, the first at `first` and each `stride` after the last. The part holds them packed.
struct part_layout {
  std::uint64_t first = 0;
  std::uint64_t length = 0;
  std::uint64_t stride = 0;
  std::uint64_t runs = 0;

  static part_layout range(std::uint64_t first, std::uint64_t size) noexcept { return {first, size, size, 1}; }

  std::uint64_t size() const noexcept { return length * runs; }

  /// Whether it has `count` elements and lies in a whole of `whole`, whatever numbers a file has given it.
  bool is_within(std::uint64_t count, std::uint64_t whole) const noexcept {
    if (length == 0 || runs == 0) return count == 0 && runs <= 1;
    if (count % length != 0 || count / length != runs || stride < length) return false;
    return length <= whole && first <= whole - length && runs - 1 <= (whole - length - first) / stride;
  }

  /// The place in the whole of the part's element `index`.
  std::uint64_t place_of(std::uint64_t index) const noexcept {
    return first + index / length * stride + index % length;
  }

  /// How many of the part's elements lie before `place` in the whole.
  std::uint64_t count_before(std::uint64_t place) const noexcept {
    if (place <= first || size() == 0) return 0;
    return std::min(size(), (place - first) / stride * length + std::min(length, (place - first) % stride));
  }

  /// The terms cancel between neighbours, so parts that tile a tensor sum to the fingerprint of the whole.
  std::uint64_t fingerprint() const noexcept {
    std::uint64_t sum = 0;
    for (std::uint64_t run = 0; run < runs; ++run)
      sum += mix(first + run * stride + length) - mix(first + run * stride);
    return sum;
  }
};

/// False where two parts certainly share nothing, which spares reading most of them.
inline bool may_overlap(const part_layout& a, const part_layout& b) noexcept {
  if (a.size() == 0 || b.size() == 0) return false;
  if (a.place_of(a.size() - 1) < b.first || b.place_of(b.size() - 1) < a.first) return false;
  if (a.runs == 1 || b.runs == 1) return true;
  const std::uint64_t period = std::gcd(a.stride, b.stride);
  const std::uint64_t distance = (b.first % period + period - a.first % period) % period;
  return distance < a.length || period - distance < b.length;
}

/// Calls `copy(index_in_from, index_in_to, count)` for whatever elements [begin, end) of `from` also belong to `to`.
template <class Copy>
void for_each_overlap(const part_layout& from, std::uint64_t begin, std::uint64_t end, const part_layout& to,
                      const Copy& copy) {
  for (std::uint64_t index = begin; index < end;) {
    const std::uint64_t run = std::min(end - index, from.length - index % from.length);
    const std::uint64_t place = from.place_of(index);
    const std::uint64_t last = to.count_before(place + run);
    for (std::uint64_t target = to.count_before(place); target < last;) {
      const std::uint64_t count = std::min(last - target, to.length - target % to.length);
      copy(index + to.place_of(target) - place, target, count);
      target += count;
    }
    index += run;
  }
}

}  // namespace lockstep::detail
