// A few bytes on the device that the host reads once they have arrived, so that it never waits for a GPU.
#pragma once

#include <cstddef>
#include <utility>

namespace lockstep::detail {

template <class Device>
class readback {
 public:
  readback(Device& device, std::size_t bytes)
      : device_(device),
        source_(device.allocate(bytes)),
        copy_(device.allocate_host(bytes)),
        copied_(device.make_event()) {}

  /// In the device's memory.
  void* data() const noexcept { return source_.data(); }
  bool is_awaited() const noexcept { return is_awaited_; }

  /// Inside a task. It does nothing while an earlier copy has yet to be taken.
  void request() {
    if (std::exchange(is_awaited_, true)) return;
    device_.copy(copy_.data(), source_.data(), source_.size());
    device_.record(copied_);
  }

  /// The bytes as they were at `request`, once; null until they have arrived.
  const void* take() {
    if (!is_awaited_ || !device_.reached(copied_)) return nullptr;
    is_awaited_ = false;
    return copy_.data();
  }

 private:
  Device& device_;
  typename Device::memory source_;
  typename Device::memory copy_;
  typename Device::event copied_;
  bool is_awaited_ = false;
};

}  // namespace lockstep::detail
