// Notices a backward that adds to gradients which `accumulate` has already taken, so that they count again and again.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/detail/engine/readback.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

struct growth_numbers {
  double squares;
  double first_squares;
  double first_weight;
  std::uint32_t steps_that_grew;
};

/// Where K like micro-batches are added up, the sum of squares grows K to K * K times. Where each overwrites the one
/// before, it stays about the same.
struct note_growth_program {
  growth_numbers* numbers;
  weight_data added;
  std::size_t micro_batches;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    if (micro_batches == 1) {
      numbers->first_squares = numbers->squares;
      numbers->first_weight = added.read();
      return;
    }
    const bool is_like_first =
        3 * added.read() <= 4 * numbers->first_weight && 3 * numbers->first_weight <= 4 * added.read();
    const bool grew = numbers->squares > 0.75 * static_cast<double>(micro_batches) * numbers->first_squares;
    if (is_like_first && grew && numbers->first_squares > 0) ++numbers->steps_that_grew;
  }
};

/// It looks at the first steps that accumulate, on the first member alone, and never waits for a GPU.
template <class Device>
class growth_probe {
 public:
  explicit growth_probe(device_comm<Device>& comm) noexcept : comm_(comm), steps_seen_(comm.rank() == 0 ? 0 : steps) {}

  bool is_looking() const noexcept { return steps_seen_ < steps; }

  /// Inside a task, while it `is_looking`: the same gradients of a step's first micro-batch, and later of its last.
  void look_at(slice_list gradients, const weight_data& added, std::size_t micro_batches) {
    Device& device = comm_.device();
    if (!numbers_) device.fill(numbers_.emplace(device, sizeof(growth_numbers)).data(), 0, sizeof(growth_numbers));
    auto* const numbers = static_cast<growth_numbers*>(numbers_->data());
    device.sum_of_squares(gradients, &numbers->squares);
    device.run(note_growth_program{numbers, added, micro_batches});
    if (micro_batches > 1 && ++steps_seen_ == steps) numbers_->request();
  }

  /// Outside a task and a capture, after a step.
  void conclude() {
    const void* const arrived = numbers_ ? numbers_->take() : nullptr;
    if (arrived == nullptr || load_unaligned<growth_numbers>(arrived).steps_that_grew < steps) return;
    comm_.warn("in each of ", steps,
               " steps the gradients grew from one micro-batch to the next, as they do when backward "
               "adds to them; `accumulate` keeps the sum itself, so set them to zero after it, or early micro-batches "
               "count several times");
  }

 private:
  static constexpr std::uint32_t steps = 8;

  device_comm<Device>& comm_;
  std::uint32_t steps_seen_;
  std::optional<readback<Device>> numbers_;
};

}  // namespace lockstep::detail
