// Scratch memory that only grows, so that steps soon stop allocating.
#pragma once

#include <cstddef>

namespace lockstep::detail {

/// The contents are lost whenever it grows. With `Pinned`, it is host memory that the device can reach.
template <class Device, bool Pinned = false>
class growing_buffer {
 public:
  /// For a size that is known in advance.
  void* reserve(Device& device, std::size_t bytes) {
    if (size() < bytes) {
      memory_ = {};
      memory_ = Pinned ? device.allocate_host(bytes) : device.allocate(bytes);
    }
    return data();
  }

  /// For a size that varies from step to step: it leaves a quarter to spare.
  template <class T = char>
  T* fit(Device& device, std::size_t count) {
    const std::size_t bytes = count * sizeof(T);
    return static_cast<T*>(size() < bytes ? reserve(device, bytes + bytes / 4) : data());
  }

  void* data() const noexcept { return memory_.data(); }
  std::size_t size() const noexcept { return memory_.size(); }

 private:
  typename Device::memory memory_;
};

}  // namespace lockstep::detail
