// The free parts of a heap. Taking and adding one cost the logarithm of their number.
#pragma once

#include <cstdint>
#include <iterator>
#include <map>
#include <new>
#include <set>
#include <utility>

namespace lockstep::detail::shm {

class free_ranges {
 public:
  bool has_room_for(std::uint64_t bytes) const noexcept {
    return !by_size_.empty() && by_size_.rbegin()->first >= bytes;
  }

  /// From the start of the smallest range that is large enough, and the lowest of those.
  std::uint64_t take(std::uint64_t bytes) {
    const auto best = by_size_.lower_bound({bytes, 0});
    if (best == by_size_.end()) throw std::bad_alloc();
    const auto [available, start] = *best;
    erase(by_start_.find(start));
    if (available > bytes) add(start + bytes, available - bytes);
    return start;
  }

  /// Joins it to its neighbours.
  void add(std::uint64_t start, std::uint64_t bytes) noexcept {
    auto next = by_start_.lower_bound(start);
    if (next != by_start_.end() && next->first == start + bytes) {
      bytes += next->second;
      next = erase(next);
    }
    if (next != by_start_.begin() && std::prev(next)->first + std::prev(next)->second == start) {
      start = std::prev(next)->first;
      bytes += std::prev(next)->second;
      erase(std::prev(next));
    }
    try {
      by_start_.emplace_hint(next, start, bytes);
      by_size_.emplace(bytes, start);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the range is merely not reused
    }
  }

 private:
  using range_map = std::map<std::uint64_t, std::uint64_t>;

  range_map::iterator erase(range_map::iterator range) noexcept {
    by_size_.erase({range->second, range->first});
    return by_start_.erase(range);
  }

  range_map by_start_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;
};

}  // namespace lockstep::detail::shm
