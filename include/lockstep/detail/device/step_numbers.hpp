// A step's few numbers, as they lie in the device's memory.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/dtype.hpp"

namespace lockstep::detail {

struct step_numbers {
  double own_weight;
  double total_weight;
  double ranks_with_data;
  double fold_scale;  // turns the caller's gradients into a term of the library's sums
  double own_scale;   // turns those sums into this rank's mean
  double scale;       // turns what is reduced into this rank's term of the mean
  double squares;
  double norm;
  double factor;
  double clipped_by;  // all factors of this step together
  double ranks_stopping;
  std::uint32_t non_finite;
  std::uint32_t was_non_finite;  // in the step before
  std::uint8_t was_dropped;
  std::uint8_t had_sigterm;
  std::uint8_t had_bad_weight;  // on this rank, in any step so far

  // For the buckets that travel before the total is known: see step_rider.hpp.
  std::uint8_t was_out_of_range;  // in any step so far
  std::int16_t unit_exponent;
  std::int16_t next_unit_exponent;
  double kept_weight;  // the bytes of a weight that lay on the device
  double early_scale;  // stands in for `scale`
  double correction;   // turns their sum into the result
};

/// `shares` is what the ranks sum as a step begins: whether each has data, the weight of each leaf, and whether each
/// has had SIGTERM. Every leaf has one owner, so their total does not depend on the world size.
struct totals_memory {
  step_numbers* numbers;
  double* shares;
  std::uint8_t* used;  // one for each parameter, then what has spoilt the step, then what `unused` gives
  std::size_t leaves;
  std::size_t parameters;

  /// The opposite of `used`. Only a rider writes it.
  LOCKSTEP_DETAIL_HOST_DEVICE std::uint8_t* unused() const noexcept { return used + parameters + 1; }
};

}  // namespace lockstep::detail
