// What a step found out. It is the same on every rank, so loops may branch on it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/engine/tally.hpp"
#include "lockstep/parameters.hpp"

namespace lockstep {

class step_result;

namespace detail {

/// Each call throws unless `step` is the latest one.
class step_reader {
 public:
  virtual step_numbers numbers(std::uint64_t step) = 0;
  virtual bool was_used(std::uint64_t step, std::size_t parameter) = 0;
  virtual const std::uint32_t* overflow_flag(std::uint64_t step) = 0;

 protected:
  step_reader() = default;
  step_reader(const step_reader&) = default;
  step_reader& operator=(const step_reader&) = default;
  ~step_reader() = default;
};

step_result result_of(step_reader& reader, std::uint64_t step) noexcept;

}  // namespace detail

/// A handle on the latest step of a `data_parallel`, valid until the next one begins. Reads are local.
/// On a GPU the first one waits for the step, and none but `non_finite_flag` can be captured.
class step_result {
 public:
  /// The sum of every rank's weight.
  double total_weight() const { return reader_->numbers(step_).total_weight; }
  /// No rank had a sample. The gradients are zeros, and the optimizer should not run.
  bool empty() const { return total_weight() == 0; }
  /// Every rank said `end_of_data`.
  bool end_of_data() const { return reader_->numbers(step_).ranks_with_data == 0; }
  /// No rank with samples had a gradient for this parameter. The optimizer should pass it over.
  bool unused(slot parameter) const { return !reader_->was_used(step_, parameter.index()); }

  /// No gradient is infinite or NaN. Ask before changing the gradients: a single rank looks only now.
  bool finite() const {
    reader_->overflow_flag(step_);
    return reader_->numbers(step_).non_finite == 0;
  }

  /// The opposite, as 0 or 1 in the device's memory, for a kernel on the step's stream. Does not wait.
  const std::uint32_t* non_finite_flag() const { return reader_->overflow_flag(step_); }

 private:
  friend step_result detail::result_of(detail::step_reader&, std::uint64_t) noexcept;

  step_result(detail::step_reader& reader, std::uint64_t step) noexcept : reader_(&reader), step_(step) {}

  detail::step_reader* reader_;
  std::uint64_t step_;
};

inline step_result detail::result_of(step_reader& reader, std::uint64_t step) noexcept { return {reader, step}; }

}  // namespace lockstep
