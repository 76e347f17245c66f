// Python's `with torch.autocast(...)`, which libtorch lacks.
#pragma once

#include <ATen/autocast_mode.h>

namespace lockstep::libtorch {

/// While it lives, this thread's products and convolutions on that kind of device are computed in `type`, and weights
/// stay as they are. Let it cover forward and the loss, but not backward. With kFloat it turns autocast off. Local.
class autocast {
 public:
  autocast(at::Device device, at::ScalarType type)
      : device_(device.type()),
        was_enabled_(at::autocast::is_autocast_enabled(device_)),
        type_before_(at::autocast::get_autocast_dtype(device_)) {
    at::autocast::set_autocast_enabled(device_, type != at::kFloat);
    if (type != at::kFloat) at::autocast::set_autocast_dtype(device_, type);
    at::autocast::increment_nesting();
  }
  autocast(const autocast&) = delete;
  autocast& operator=(const autocast&) = delete;

  ~autocast() {
    // The cache holds casts of the weights, which the optimizer is about to change.
    if (at::autocast::decrement_nesting() == 0) at::autocast::clear_cache();
    at::autocast::set_autocast_enabled(device_, was_enabled_);
    at::autocast::set_autocast_dtype(device_, type_before_);
  }

 private:
  at::DeviceType device_;
  bool was_enabled_;
  at::ScalarType type_before_;
};

}  // namespace lockstep::libtorch
