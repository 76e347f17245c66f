// Draws with replacement, in proportion to weights. Checkpoints store a place in this order, so it never changes.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "lockstep/detail/data/batch_schedule.hpp"

namespace lockstep::detail {

using running_totals = std::shared_ptr<const std::vector<std::uint64_t>>;

/// Each draw is a function of its place in the epoch alone, so no rank needs the draws of another.
struct weighted_order {
  running_totals totals;
  std::uint64_t key;

  std::uint64_t operator()(std::uint64_t place) const noexcept {
    __extension__ using wide = unsigned __int128;
    const auto point = static_cast<std::uint64_t>(wide{fold(key, place)} * totals->back() >> 64U);
    return static_cast<std::uint64_t>(std::upper_bound(totals->begin(), totals->end(), point) - totals->begin());
  }
};

/// Weights become integers by an exact scaling, so that the draws do not depend on a compiler's order of additions.
template <class Weights>
running_totals total_weights(const sampler_rank& place, const Weights& weights) {
  double largest = 0;
  std::size_t count = 0;
  for (const auto& each : weights) {
    const auto weight = static_cast<double>(each);
    if (!is_finite(weight) || weight < 0) {
      place.refuse("the weight of sample ", count, " is ", weight, "; weights must be finite and at least 0");
    }
    largest = std::max(largest, weight);
    ++count;
  }
  if (largest == 0) place.refuse("none of ", counted(count, "weight"), " is above 0, so nothing can be drawn");

  int exponent = 0;
  std::frexp(largest, &exponent);
  int shift = 63 - exponent;
  for (std::size_t rest = count; rest != 0; rest >>= 1U) --shift;

  auto totals = std::make_shared<std::vector<std::uint64_t>>();
  totals->reserve(count);
  std::uint64_t total = 0;
  for (const auto& each : weights) {
    const auto weight = static_cast<double>(each);
    if (weight > 0) total += std::max<std::uint64_t>(1, static_cast<std::uint64_t>(std::ldexp(weight, shift)));
    totals->push_back(total);
  }
  return totals;
}

}  // namespace lockstep::detail
