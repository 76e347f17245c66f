// Finds two of a model's tensors that share memory.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/base/sort.hpp"

namespace lockstep::detail {

/// For one list, whose tensors may move but keep their sizes. It sorts only when one has moved.
class overlap_finder {
 public:
  explicit overlap_finder(std::size_t tensors) : known_apart_(tensors) { starts_.reserve(tensors); }

  /// `tensor(index)` gives a slice, which is passed over if it is null.
  template <class Tensor>
  std::optional<std::pair<std::size_t, std::size_t>> find(const Tensor& tensor) {
    std::size_t unmoved = 0;
    while (unmoved < known_apart_.size() && tensor(unmoved).data == known_apart_[unmoved].data) ++unmoved;
    if (unmoved == known_apart_.size()) return std::nullopt;
    for (std::size_t index = unmoved; index < known_apart_.size(); ++index) known_apart_[index] = tensor(index);
    return search();
  }

 private:
  std::optional<std::pair<std::size_t, std::size_t>> search() {
    starts_.clear();
    for (std::size_t index = 0; index < known_apart_.size(); ++index) {
      const auto start = reinterpret_cast<std::uintptr_t>(known_apart_[index].data);
      if (start != 0) starts_.push_back({start, index});
    }
    if (!std::is_sorted(starts_.begin(), starts_.end())) std::sort(starts_.begin(), starts_.end());
    for (std::size_t i = 1; i < starts_.size(); ++i) {
      const auto [start, index] = starts_[i - 1];
      if (start + known_apart_[index].bytes() <= starts_[i].key) continue;
      std::fill(known_apart_.begin(), known_apart_.end(), slice{});
      return std::pair(index, starts_[i].index);
    }
    return std::nullopt;
  }

  std::vector<slice> known_apart_;
  std::vector<keyed_index> starts_;
};

}  // namespace lockstep::detail
