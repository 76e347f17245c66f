// Connects the ranks of one host through shared memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/transport/shm/transport.hpp"

namespace lockstep::host {

/// Only a template argument, as in `data_parallel<transport>`.
using transport = detail::shm_transport;
using communicator = lockstep::communicator<transport>;

/// Every rank must call it, and it blocks until all have. Throws if the job spans hosts.
inline communicator connect(job& job) { return communicator(job); }

/// A standard allocator whose memory the other ranks can reach, so that gradients in it are reduced
/// where they lie, in one pass. Allocating is local and thread-safe, and aligns to 128 bytes. The
/// memory may outlive the communicator. A child made by `fork` shares it rather than copying it.
template <class T>
class allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  /// With a communicator of another transport, or none, it gives ordinary memory.
  allocator() = default;
  template <class Transport>
  allocator(const lockstep::communicator<Transport>& world) {
    if constexpr (std::is_same_v<Transport, detail::shm_transport>)
      heap_ = detail::channel_of(world).transport().heap();
  }
  template <class U>
  allocator(const allocator<U>& other) noexcept : heap_(other.heap_) {}

  // An allocator that was moved from must still equal its copy.
  allocator(const allocator&) = default;
  allocator& operator=(const allocator&) = default;

  T* allocate(std::size_t count) {
    static_assert(alignof(T) <= 128, "lockstep::host::allocator aligns to 128 bytes at most");
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
    return static_cast<T*>(heap_ ? heap_->allocate(count * sizeof(T)) : ::operator new(count * sizeof(T), alignment));
  }

  void deallocate(T* data, std::size_t count) noexcept {
    heap_ ? heap_->deallocate(data, count * sizeof(T)) : ::operator delete(data, alignment);
  }

  template <class U>
  bool operator==(const allocator<U>& other) const noexcept {
    return heap_ == other.heap_;
  }
  template <class U>
  bool operator!=(const allocator<U>& other) const noexcept {
    return heap_ != other.heap_;
  }

 private:
  template <class>
  friend class allocator;

  static constexpr std::align_val_t alignment{128};

  std::shared_ptr<detail::shm::heap> heap_;
};

}  // namespace lockstep::host
