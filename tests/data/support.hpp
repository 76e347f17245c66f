// What the tests of all samplers share.
#pragma once

#include <doctest/doctest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <vector>

#include "lockstep/detail/data/batch.hpp"

namespace data_test {

using indices = std::vector<std::uint64_t>;
using steps = std::vector<indices>;

struct place {
  int index = 0;
  int count = 1;
  int budget = 1;

  int rank() const { return index; }
  int size() const { return count; }
  int threads() const { return budget; }
};

inline indices up_to(std::uint64_t count) {
  indices all(count);
  std::iota(all.begin(), all.end(), 0);
  return all;
}

inline indices flattened(const steps& batches) {
  indices all;
  for (const indices& batch : batches) all.insert(all.end(), batch.begin(), batch.end());
  return all;
}

inline indices sorted(indices values) {
  std::sort(values.begin(), values.end());
  return values;
}

/// Each step's shares, joined in rank order. `make(place)` gives a sampler.
template <class Make>
steps joined(const Make& make, int ranks, lockstep::sampler_position from = {}) {
  steps result;
  for (int rank = 0; rank < ranks; ++rank) {
    std::size_t step = 0;
    for (const auto& batch : make(place{rank, ranks}).epoch(from.epoch, from.samples_consumed)) {
      if (rank == 0) result.emplace_back();
      indices& global = result.at(step++);
      CHECK(batch.offset() == global.size());
      if (!batch.empty()) CHECK(batch.global(batch.offset()) == batch[0]);
      global.insert(global.end(), batch.begin(), batch.end());
      if (rank == ranks - 1) CHECK(batch.global_size() == global.size());
    }
    CHECK(step == result.size());
  }
  return result;
}

/// The global batches are the same at every world size, and after every step another world size can go on.
template <class Make>
void check_independent_of_ranks(const Make& make) {
  const steps expected = joined(make, 1, {2, 0});
  for (const int ranks : {2, 3, 8}) CHECK(joined(make, ranks, {2, 0}) == expected);
  steps rest = expected;
  for (const auto& batch : make(place{1, 2}).epoch(2)) {
    rest.erase(rest.begin());
    if (rest.empty()) {
      CHECK(batch.next_position() == lockstep::sampler_position{3, 0});
    } else {
      CHECK(joined(make, 3, batch.next_position()) == rest);
    }
  }
}

/// Pearson's statistic against equal counts, in standard deviations from its mean.
inline double unevenness(const std::vector<double>& counts) {
  const auto cells = static_cast<double>(counts.size());
  const double expected = std::accumulate(counts.begin(), counts.end(), 0.0) / cells;
  double statistic = 0;
  for (const double count : counts) statistic += (count - expected) * (count - expected) / expected;
  return std::abs(statistic - (cells - 1)) / std::sqrt(2 * (cells - 1));
}

}  // namespace data_test
