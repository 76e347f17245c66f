// A dynamic loss scale for half-precision training.
#pragma once

#include <algorithm>
#include <cstdint>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

struct loss_scaler_options {
  double initial = 65536;
  /// The scale never falls below this, so gradients that are NaN for another reason cannot take it to 0.
  double floor = 1;
  /// The scale doubles after this many steps without an overflow.
  std::uint64_t growth_interval = 2000;
};

/// All that a checkpoint needs to keep.
struct loss_scaler_state {
  double scale = 0;
  std::uint64_t clean_steps = 0;
};

/// Local arithmetic. Ranks stay equal because each feeds it the step's shared verdict.
class loss_scaler {
 public:
  explicit loss_scaler(const loss_scaler_options& options = {}) : options_(options) {
    if (!detail::is_finite(options.floor) || options.floor <= 0 || options.growth_interval == 0) {
      throw error(error_kind::usage, "a loss scaler needs a floor and a growth_interval above 0");
    }
    restore({options.initial, 0});
  }

  /// Multiply the loss by this before backward.
  double scale() const noexcept { return state_.scale; }

  /// Takes `step.finite()`, and returns it: whether the optimizer should run.
  bool update(bool finite) noexcept {
    if (!finite) {
      state_ = {std::max(state_.scale / 2, options_.floor), 0};
    } else if (++state_.clean_steps >= options_.growth_interval) {
      state_ = {state_.scale * 2 <= ceiling ? state_.scale * 2 : state_.scale, 0};
    }
    return finite;
  }

  loss_scaler_state state() const noexcept { return state_; }

  void restore(const loss_scaler_state& saved) {
    if (!detail::is_finite(saved.scale) || saved.scale < options_.floor || saved.scale > ceiling) {
      throw error(error_kind::usage,
                  detail::concat("a loss scale of ", saved.scale, " is out of range; give one from the floor, ",
                                 options_.floor, ", to 2^64"));
    }
    state_ = saved;
  }

 private:
  // Far from where the scale or its reciprocal would leave fp32.
  static constexpr double ceiling = 0x1p64;

  loss_scaler_options options_;
  loss_scaler_state state_;
};

}  // namespace lockstep
