// A step's totals as fp32 numbers that are summed with its buckets, and the work that pack and unpack do on them.
//
// The weights ride with the first bucket, so that bucket is scaled before their total is known: by the rank's weight,
// and by the total's inverse as it is unpacked. The flags that say who used a parameter ride with the last bucket,
// and the first of them also says whether a rank has dropped the step.
//
// Weights are counted in a unit, which is 1 unless those of the first step would take gradients out of fp32's range.
// It returns to 1 if a later total does not fit it.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/detail/device/step_numbers.hpp"

namespace lockstep::detail {

/// A weight travels as fixed-point digits in base 256, which fp32 sums exactly over 65,536 ranks.
struct riding_weights {
  static constexpr int digits = 32;
  static constexpr int lowest_exponent = -160;  // of the first digit, in units
  static constexpr int highest_exponent = lowest_exponent + 8 * digits;
  static constexpr int least_total_exponent = -104;  // below it, a total would lose bits and gradients could vanish

  float digit[digits];  // NOLINT(*-avoid-c-arrays)
  float has_data;
  float has_weight;
  float is_too_heavy;
  float had_sigterm;
};

/// Travels by value with a launch of pack, or of unpack if it `arrives`. Every thread of the launch may call `scale`,
/// and one further block calls `work`, which writes nothing that `scale` reads.
struct step_rider {
  totals_memory at{};
  weight_data last;
  riding_weights* weights = nullptr;  ///< Only with the first bucket.
  float* usage = nullptr;             ///< Only with the last: one for each parameter.
  bool arrives = false;
  bool follows_sums = false;  ///< The weights of the micro-batches have been added up in `at`.
  bool skips_some = false;    ///< `at.used` says which parameters this rank used.
  bool drops = false;         ///< This rank has dropped the step.

  LOCKSTEP_DETAIL_HOST_DEVICE bool has_work() const noexcept { return weights != nullptr || usage != nullptr; }

  /// NaN if it was negative, which the host cannot refuse where only a GPU reads it.
  LOCKSTEP_DETAIL_HOST_DEVICE double own_weight() const noexcept {
    const double weight = follows_sums ? at.shares[1] : last.read();
    return weight < 0 ? not_a_number() : weight;
  }

  /// What the first bucket is multiplied by.
  LOCKSTEP_DETAIL_HOST_DEVICE double scale() const noexcept {
    const double divided_by = last.divisor(unit());
    if (!arrives) return to_sum() / divided_by;
    const double total = total_weight();
    return total == 0 ? 0 : divided_by / last.divisor(total);
  }

  LOCKSTEP_DETAIL_HOST_DEVICE void work(unsigned thread, unsigned threads) const noexcept {
    if (weights != nullptr && thread == 0) arrives ? take_weights() : offer_weight();
    if (usage == nullptr) return;
    // A rank without samples used nothing, whatever its buffers hold.
    const bool has_samples = !arrives && (weights != nullptr ? own_weight() : at.numbers->own_weight) != 0;
    for (std::size_t i = thread; i < at.parameters; i += threads) {
      if (arrives) {
        at.used[i] = usage[i] != 0 ? 1 : 0;
        at.unused()[i] = usage[i] != 0 ? 0 : 1;
      } else {
        usage[i] = count_of(has_samples && (!skips_some || at.used[i] != 0));
      }
    }
    if (thread != 0) return;
    if (!arrives && drops) usage[0] = beyond_any_count;
    if (arrives) at.numbers->was_dropped = usage[0] >= beyond_any_count ? 1 : 0;
    if (arrives && at.numbers->was_dropped != 0) at.numbers->non_finite = 1;
  }

  LOCKSTEP_DETAIL_HOST_DEVICE void choose_unit(double first_total) const noexcept {
    const int exponent = first_total >= power_of_two(-1022) && is_finite(first_total) ? ilogb(first_total) : 0;
    const bool fits =
        exponent >= riding_weights::least_total_exponent && exponent < riding_weights::highest_exponent - 2;
    at.numbers->next_unit_exponent = static_cast<std::int16_t>(fits ? 0 : exponent);
  }

 private:
  static constexpr float beyond_any_count = 0x1p30F;

  LOCKSTEP_DETAIL_HOST_DEVICE static double not_a_number() noexcept {
    return bit_cast<double>(std::uint64_t{0x7ff8} << 48U);
  }
  LOCKSTEP_DETAIL_HOST_DEVICE static double power_of_two(int exponent) noexcept {
    return bit_cast<double>(static_cast<std::uint64_t>(1023 + exponent) << 52U);
  }
  LOCKSTEP_DETAIL_HOST_DEVICE static float count_of(bool holds) noexcept { return holds ? 1.0F : 0.0F; }

  LOCKSTEP_DETAIL_HOST_DEVICE double unit() const noexcept {
    return power_of_two(arrives ? at.numbers->unit_exponent : at.numbers->next_unit_exponent);
  }

  /// What turns the gradients that are packed into a sum over this rank's samples.
  LOCKSTEP_DETAIL_HOST_DEVICE double to_sum() const noexcept {
    return follows_sums ? at.numbers->own_weight : last.to_sum() / last.loss_scale;
  }

  /// From the lowest digit up, so that a total which fp64 can hold is exact. Most digits are 0, and fp64 is slow on
  /// many GPUs.
  LOCKSTEP_DETAIL_HOST_DEVICE double total_in_units() const noexcept {
    double total = 0;
    for (int i = 0; i < riding_weights::digits; ++i) {
      if (const float digit = weights->digit[i]; digit != 0)
        total += static_cast<double>(digit) * power_of_two(riding_weights::lowest_exponent + 8 * i);
    }
    return total;
  }

  LOCKSTEP_DETAIL_HOST_DEVICE bool is_out_of_range(double in_units) const noexcept {
    return weights->is_too_heavy != 0 ||
           (weights->has_weight != 0 && in_units < power_of_two(riding_weights::least_total_exponent));
  }

  LOCKSTEP_DETAIL_HOST_DEVICE double total_weight() const noexcept {
    const double in_units = total_in_units();
    return is_out_of_range(in_units) ? not_a_number() : in_units * unit();
  }

  LOCKSTEP_DETAIL_HOST_DEVICE void offer_weight() const noexcept {
    step_numbers& n = *at.numbers;
    const double weight = own_weight();
    double rest = weight / unit() * power_of_two(-riding_weights::highest_exponent);
    weights->is_too_heavy = count_of(rest >= 1 && is_finite(weight));
    if (rest >= 1) rest = not_a_number();
    for (int i = riding_weights::digits; i-- > 0;) {
      const double digit = floor(rest * 256);
      rest = rest * 256 - digit;
      weights->digit[i] = static_cast<float>(digit);
    }
    weights->has_data = count_of(follows_sums ? at.shares[0] != 0 : last.has_data);
    weights->has_weight = count_of(weight != 0);
    weights->had_sigterm = n.had_sigterm;
    if (!follows_sums) {
      n.own_weight = weight;
      n.fold_scale = to_sum();
    }
    if (!is_finite(weight)) n.had_bad_weight = 1;
    n.unit_exponent = n.next_unit_exponent;
    n.early_scale = scale();
    n.non_finite = 0;
  }

  LOCKSTEP_DETAIL_HOST_DEVICE void take_weights() const noexcept {
    step_numbers& n = *at.numbers;
    n.total_weight = total_weight();
    n.ranks_with_data = static_cast<double>(weights->has_data);
    n.ranks_stopping = static_cast<double>(weights->had_sigterm);
    n.clipped_by = 1;
    n.correction = scale();
    n.scale = n.total_weight == 0 ? 0 : (follows_sums ? n.own_weight : n.fold_scale) / last.divisor(n.total_weight);
    if (!is_out_of_range(total_in_units())) return;
    n.was_out_of_range = 1;
    n.next_unit_exponent = 0;
  }
};

}  // namespace lockstep::detail
