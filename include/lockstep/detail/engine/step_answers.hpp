// Answers a `step_result`'s questions from a step's totals.
#pragma once

#include <cstddef>
#include <cstdint>

#include "lockstep/detail/engine/step_totals.hpp"
#include "lockstep/step.hpp"

namespace lockstep::detail {

template <class Device>
class step_answers : public step_reader {
 public:
  double total_weight(std::uint64_t number) final { return numbers(number).total_weight; }
  bool any_rank_had_data(std::uint64_t number) final { return numbers(number).ranks_with_data != 0; }
  bool stop_requested(std::uint64_t number) final { return numbers(number).ranks_stopping != 0; }

  bool was_dropped(std::uint64_t number) final {
    const bool is_dropped = numbers(number).was_dropped != 0;
    step_.has_unread_drop = false;
    return is_dropped;
  }

  bool overflowed(std::uint64_t number) final {
    overflow_flag(number);
    return numbers(number).non_finite != 0;
  }

  bool was_used(std::uint64_t number, std::size_t parameter) final {
    require_latest(number);
    const std::size_t slots = totals().memory().parameters;
    if (parameter >= slots) asked_in_.refuse("`unused` got slot ", parameter, " of ", slots);
    return totals().was_used(parameter, step_.stream);
  }

  const std::uint32_t* overflow_flag(std::uint64_t number) override {
    require_latest(number);
    return &totals().numbers()->non_finite;
  }

 protected:
  /// Borrows `comm`.
  explicit step_answers(const any_comm& comm) noexcept : asked_in_(comm) {}
  ~step_answers() = default;

  virtual step_totals<Device>& totals() noexcept = 0;

  step_result result() noexcept { return access::make<step_result>(static_cast<step_reader&>(*this), step_.finished); }

  void require_latest(std::uint64_t number) const {
    if (step_.has_result && number == step_.finished) return;
    asked_in_.refuse("a step_result was read after the next step began; read it before, and keep the value");
  }

  step<typename Device::stream_type> step_;  // NOLINT(*-non-private-member-variables-in-classes)

 private:
  step_numbers numbers(std::uint64_t number) {
    require_latest(number);
    return totals().read(step_.stream);
  }

  const any_comm& asked_in_;
};

}  // namespace lockstep::detail
