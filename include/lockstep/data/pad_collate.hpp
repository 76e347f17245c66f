// A collate function that turns sequences of many lengths into one matrix.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <vector>

#include "lockstep/detail/base/bits.hpp"

namespace lockstep {

template <class T>
struct padded_batch {
  std::vector<T> values;               ///< `lengths.size()` rows of `width`, padded on the right.
  std::vector<std::uint64_t> lengths;  ///< Of each row, before padding.
  std::size_t width = 0;
  std::uint64_t tokens = 0;  ///< The sum of the lengths: the weight of a loss that is a mean over tokens.
};

template <class T>
struct pad_collate {
  T padding{};
  std::size_t width_multiple = 1;  ///< The width is the longest row's length, rounded up to a multiple of this.

  template <class Sequences>
  padded_batch<T> operator()(const Sequences& sequences) const {
    padded_batch<T> batch;
    batch.lengths.reserve(std::size(sequences));
    for (const auto& sequence : sequences) {
      batch.lengths.push_back(std::size(sequence));
      batch.width = std::max<std::size_t>(batch.width, std::size(sequence));
      batch.tokens += std::size(sequence);
    }
    batch.width = detail::round_up(batch.width, std::max<std::size_t>(1, width_multiple));
    batch.values.reserve(batch.lengths.size() * batch.width);
    for (const auto& sequence : sequences) {
      batch.values.insert(batch.values.end(), std::begin(sequence), std::end(sequence));
      batch.values.insert(batch.values.end(), batch.width - std::size(sequence), padding);
    }
    return batch;
  }
};

}  // namespace lockstep
