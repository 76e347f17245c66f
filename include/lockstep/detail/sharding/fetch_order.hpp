// Guesses which unit will be needed next, from the order of the last micro-batch.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <vector>

namespace lockstep::detail {

struct unit_use {
  std::size_t unit = 0;
  bool is_backward = false;

  friend bool operator==(unit_use a, unit_use b) noexcept { return a.unit == b.unit && a.is_backward == b.is_backward; }
};

/// Its guesses follow from the uses alone, so ranks that use the same units make the same collectives.
///
/// The program may change the weights between two passes, and a unit that was fetched before that would be stale. So it
/// never guesses the start of a pass, forward or backward, until it knows that the pass has begun.
class fetch_order {
 public:
  /// Until a micro-batch has ended, it expects the units in order and then in reverse.
  explicit fetch_order(std::size_t units) : most_uses_(16 * units + 64) {
    expected_.reserve(most_uses_);
    seen_.reserve(most_uses_);
    for (std::size_t unit = 0; unit < units; ++unit) expected_.push_back({unit, false});
    for (std::size_t unit = units; unit-- > 0;) expected_.push_back({unit, true});
  }

  /// Notes a use that needs its unit fetched, and gives the unit to fetch after it.
  std::optional<std::size_t> next_after(unit_use used, bool has_backward_begun) {
    if (seen_.size() < most_uses_) seen_.push_back(used);
    auto found = std::find(expected_.begin() + place_, expected_.end(), used);
    if (found == expected_.end()) found = std::find(expected_.begin(), expected_.end(), used);
    const std::ptrdiff_t index = found - expected_.begin();
    if (!has_learnt_ && index != place_ && index != 0) is_guessing_ = false;
    if (found == expected_.end()) return std::nullopt;
    place_ = index + 1;
    if (!is_guessing_ || ++found == expected_.end()) return std::nullopt;
    if (!has_backward_begun && (found->is_backward || *found == expected_[0])) return std::nullopt;
    return found->unit;
  }

  /// A micro-batch that follows a long evaluation teaches nothing.
  void end_micro_batch() noexcept {
    if (seen_.size() < most_uses_ && !seen_.empty()) {
      expected_.swap(seen_);
      has_learnt_ = is_guessing_ = true;
    }
    seen_.clear();
    place_ = 0;
  }

 private:
  std::size_t most_uses_;
  std::vector<unit_use> expected_;
  std::vector<unit_use> seen_;
  std::ptrdiff_t place_ = 0;  ///< In `expected_`.
  bool has_learnt_ = false;
  bool is_guessing_ = true;
};

}  // namespace lockstep::detail
