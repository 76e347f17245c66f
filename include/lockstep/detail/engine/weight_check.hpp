// Refuses a weight that is no count, for dense steps and sparse rows alike.
#pragma once

#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/detail/group/any_comm.hpp"

namespace lockstep::detail {

/// `memory` is the device's. The host cannot look at a weight that lies on a GPU.
inline void require_valid(const weight_data& given, const any_comm& comm, memory_kind memory) {
  const double amount = memory == memory_kind::host ? given.read() : given.amount;
  if (!is_finite(amount) || amount < 0) {
    comm.refuse("a weight of ", amount, " is not a count; pass the samples or tokens behind the gradients, or 0");
  }
  if (!is_finite(given.loss_scale) || given.loss_scale <= 0)
    comm.refuse("a loss scale must be above 0, not ", given.loss_scale);
}

}  // namespace lockstep::detail
