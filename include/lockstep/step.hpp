// How much a rank's gradients count. A step's result is the sum of weight x mean gradient over the
// ranks, divided by the sum of the weights: the mean over the global batch, however it was dealt.
#pragma once

#include <cstdint>
#include <type_traits>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/dtype.hpp"

namespace lockstep {

class weight;

namespace detail {

struct weight_data {
  double amount = 0;
  const void* on_device = nullptr;
  dtype device_type = dtype::f64;
  bool is_mean = true;
  bool has_data = true;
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

weight weight_from(const weight_data& data) noexcept;
const weight_data& data_of(const weight& of) noexcept;

}  // namespace detail

/// Make one with `mean_over`, `sum_over` or `end_of_data`.
class weight {
 public:
  /// The gradients carry this loss scale, and the step divides by it in the same pass. Leave it out
  /// for fp16 gradients, which would underflow, and divide in the optimizer instead.
  weight with_loss_scale(double scale) const noexcept {
    weight result = *this;
    result.data_.loss_scale = scale;
    return result;
  }

 private:
  friend weight detail::weight_from(const detail::weight_data&) noexcept;
  friend const detail::weight_data& detail::data_of(const weight&) noexcept;

  explicit weight(const detail::weight_data& data) noexcept : data_(data) {}

  detail::weight_data data_;
};

inline weight detail::weight_from(const weight_data& data) noexcept { return weight(data); }
inline const detail::weight_data& detail::data_of(const weight& of) noexcept { return of.data_; }

/// This rank's gradients are the mean over `amount` samples or tokens. `amount` is a number, or a
/// pointer to one in the device's memory that stays valid until the step is finished and is read in
/// stream order. At 0 the gradients are ignored, whatever they hold.
template <class Amount>
weight mean_over(Amount amount) noexcept {
  return detail::weight_from(detail::make_weight(amount, true));
}

/// The same, for gradients that are a sum. The step's result is still the mean.
template <class Amount>
weight sum_over(Amount amount) noexcept {
  return detail::weight_from(detail::make_weight(amount, false));
}

/// This rank's stream has run out. It keeps stepping, with weight 0, until the step says that all have.
inline weight end_of_data() noexcept {
  detail::weight_data made;
  made.has_data = false;
  return detail::weight_from(made);
}

}  // namespace lockstep
