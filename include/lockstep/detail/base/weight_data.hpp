// What a `weight` holds. It is plain data, so that a kernel can take it.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lockstep/dtype.hpp"

namespace lockstep::detail {

struct weight_data {
  double amount = 0;
  const void* on_device = nullptr;
  dtype device_type = dtype::f64;
  bool is_mean = true;
  bool has_data = true;
  bool keeps_sum = false;
  double loss_scale = 1;

  /// Only where the device's memory is.
  LOCKSTEP_DETAIL_HOST_DEVICE double read() const noexcept {
    if (on_device == nullptr) return amount;
    switch (device_type) {
      case dtype::f32: return static_cast<double>(*static_cast<const float*>(on_device));
      case dtype::i32: return *static_cast<const std::int32_t*>(on_device);
      case dtype::u32: return *static_cast<const std::uint32_t*>(on_device);
      case dtype::i64: return static_cast<double>(*static_cast<const std::int64_t*>(on_device));
      case dtype::u64: return static_cast<double>(*static_cast<const std::uint64_t*>(on_device));
      default: return *static_cast<const double*>(on_device);
    }
  }

  /// What turns the caller's gradients into a sum over its samples.
  LOCKSTEP_DETAIL_HOST_DEVICE double to_sum() const noexcept {
    const double samples = read();
    return is_mean || samples == 0 ? samples : 1;
  }

  /// What the sum over all ranks' samples is divided by. A total that is NaN stays so, and spoils the step.
  LOCKSTEP_DETAIL_HOST_DEVICE double divisor(double total) const noexcept {
    return keeps_sum && is_finite(total) ? 1 : total;
  }

  bool is_known_zero() const noexcept { return on_device == nullptr && amount == 0; }
};

template <class Amount>
weight_data make_weight(Amount amount, bool is_mean) noexcept {
  weight_data made;
  made.is_mean = is_mean;
  if constexpr (std::is_pointer_v<Amount>) {
    using element = std::remove_pointer_t<Amount>;
    static_assert(std::is_arithmetic_v<element> && (sizeof(element) == 4 || sizeof(element) == 8),
                  "a weight on the device is a float, a double, or an integer of 32 or 64 bits");
    made.on_device = amount;
    made.device_type = dtype_of<element>();
  } else {
    static_assert(std::is_arithmetic_v<Amount>, "a weight is a number, or a pointer to one on the device");
    made.amount = static_cast<double>(amount);
  }
  return made;
}

}  // namespace lockstep::detail
