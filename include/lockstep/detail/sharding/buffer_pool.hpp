// The buffers of the units in use. It grows until it has what a step needs, and then allocates no more.
#pragma once

#include <cstddef>
#include <vector>

namespace lockstep::detail {

template <class Device>
class buffer_pool {
 public:
  /// With `is_zeroed`, new buffers hold zeros.
  buffer_pool(Device& device, bool is_zeroed) noexcept : device_(device), is_zeroed_(is_zeroed) {}

  /// Outside a task. The smallest free buffer that fits; else the largest free one grows, which waits for the queue.
  void* take(std::size_t bytes, typename Device::stream_type stream) {
    buffer* fitting = nullptr;
    buffer* largest = nullptr;
    for (buffer& each : buffers_) {
      if (each.is_taken) continue;
      const std::size_t size = each.memory.size();
      if (size >= bytes && (fitting == nullptr || size < fitting->memory.size())) fitting = &each;
      if (largest == nullptr || size > largest->memory.size()) largest = &each;
    }
    buffer& chosen = fitting != nullptr ? *fitting : grow(largest, bytes, stream);
    chosen.is_taken = true;
    return chosen.memory.data();
  }

  /// Tasks that are already queued may still use it, since its next use follows them.
  void give_back(const void* data) noexcept {
    for (buffer& each : buffers_) {
      if (each.memory.data() == data) each.is_taken = false;
    }
  }

  std::size_t memory_bytes() const noexcept {
    std::size_t bytes = 0;
    for (const buffer& each : buffers_) bytes += each.memory.size();
    return bytes;
  }

 private:
  struct buffer {
    typename Device::memory memory;
    bool is_taken = false;
  };

  buffer& grow(buffer* free, std::size_t bytes, typename Device::stream_type stream) {
    if (free != nullptr) device_.wait();
    buffer& grown = free != nullptr ? *free : buffers_.emplace_back();
    grown.memory = {};
    grown.memory = device_.allocate(bytes);
    if (is_zeroed_) device_.enqueue(stream, [&] { device_.fill(grown.memory.data(), 0, bytes); });
    return grown;
  }

  Device& device_;
  bool is_zeroed_;
  std::vector<buffer> buffers_;
};

}  // namespace lockstep::detail
