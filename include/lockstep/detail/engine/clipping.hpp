// The norm of a step's gradient, wherever its parts lie, and clipping by it.
#pragma once

#include <cmath>
#include <limits>

#include "lockstep/detail/device/step_numbers.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

/// For a clipping that only measures.
inline constexpr double no_limit = std::numeric_limits<double>::max();

inline void require_valid_limit(double limit, const any_comm& comm) {
  if (!is_finite(limit) || limit <= 0) comm.refuse("`clip_norm` needs a finite limit above 0, not ", limit);
}

struct clip_program {
  step_numbers* numbers;
  double limit;

  LOCKSTEP_DETAIL_HOST_DEVICE void operator()() const {
    numbers->norm = sqrt(numbers->squares);
    // An overflow is left as it is, for the loss scaler to see.
    const bool clips = is_finite(numbers->squares) && numbers->norm + 1e-6 > limit;
    numbers->factor = clips ? limit / (numbers->norm + 1e-6) : 1;
    numbers->clipped_by *= numbers->factor;
  }
};

/// Inside a task. The rest of the gradient is with the other members if `own` `are_shards`, and with any other
/// `stages`.
template <class Device>
void clip_gradients(device_comm<Device>& comm, slice_list own, bool are_shards, device_comm<Device>* stages,
                    step_numbers* numbers, double limit, call_site site) {
  const call_context context{purpose::gradient_norm, site};
  const slice squares{&numbers->squares, 1, dtype::f64};
  Device& device = comm.device();
  device.sum_of_squares(own, &numbers->squares);
  if (are_shards) comm.all_reduce(context, squares, reduce_op::sum);
  if (stages != nullptr) stages->all_reduce_within(comm, context, squares, reduce_op::sum);
  device.run(clip_program{numbers, limit});
  device.scale(own, &numbers->factor);
}

}  // namespace lockstep::detail
