// Refuses a weight that is no count, for dense steps and sparse rows alike.
#pragma once

#include <string>

#include "lockstep/detail/base/weight_data.hpp"
#include "lockstep/detail/group/device_comm.hpp"

namespace lockstep::detail {

template <class Refuser>
void require_valid(double amount, double loss_scale, const Refuser& rank) {
  if (!is_finite(amount) || amount < 0) {
    rank.refuse("a weight of ", amount, " is not a count; pass the samples or tokens behind the gradients, or 0");
  }
  if (!is_finite(loss_scale) || loss_scale <= 0) rank.refuse("a loss scale must be above 0, not ", loss_scale);
}

/// `memory` is the device's. The host cannot look at a weight that lies on a GPU.
template <class Device>
void require_valid(const weight_data& given, const device_comm<Device>& comm, memory_kind memory) {
  if constexpr (Device::kind != memory_kind::host) {
    const std::string where = given.on_device != nullptr ? comm.device().misplacement(given.on_device) : "";
    if (!where.empty()) comm.refuse("a weight that was passed as a pointer is ", where);
  }
  require_valid(memory == memory_kind::host ? given.read() : given.amount, given.loss_scale, comm);
}

}  // namespace lockstep::detail
