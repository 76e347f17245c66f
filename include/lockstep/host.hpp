// Connects the ranks of one host through shared memory.
#pragma once

#include <cstddef>
#include <memory>
#include <new>
#include <type_traits>

#include "lockstep/communicator.hpp"

namespace lockstep::detail {

class host_device;

namespace shm {
class heap;
/// Null where any memory is reduced in place.
std::shared_ptr<heap> heap_of(any_comm& comm) noexcept;
void* allocate_in(heap& memory, std::size_t bytes);
void deallocate_in(heap& memory, void* data, std::size_t bytes) noexcept;
}  // namespace shm

}  // namespace lockstep::detail

namespace lockstep::host {

/// Only a template argument, as in `data_parallel<transport>`.
struct transport {
  using device_type = detail::host_device;
  using stream_type = detail::no_stream;
};

using communicator = lockstep::communicator<transport>;

/// Every rank of the job must call it, and it blocks until all have. Throws a launch error if the job spans hosts.
communicator connect(job& job);

/// A standard allocator whose memory one communicator's other ranks on this host can reach, so that its collectives
/// reduce gradients where they lie, in one pass. Allocating is local and thread-safe, and aligns to 128 bytes. The
/// memory may outlive the communicator and the job. More than the host or the cgroup has left is `std::bad_alloc`.
/// A child made by `fork` shares it rather than copying it and cannot free it; what the child allocates is its own.
template <class T>
class allocator {
 public:
  using value_type = T;
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  /// With a communicator of GPUs, or none, it gives ordinary memory.
  allocator() = default;
  template <class Transport>
  allocator(const lockstep::communicator<Transport>& world) {
    if constexpr (std::is_same_v<typename Transport::device_type, detail::host_device>)
      heap_ = detail::shm::heap_of(*detail::access::state(world));
  }
  template <class U>
  allocator(const allocator<U>& other) noexcept : heap_(other.heap_) {}

  // An allocator that was moved from must still equal its copy.
  allocator(const allocator&) = default;
  allocator& operator=(const allocator&) = default;

  T* allocate(std::size_t count) {
    static_assert(alignof(T) <= 128, "lockstep::host::allocator aligns to 128 bytes at most");
    if (count > SIZE_MAX / sizeof(T)) throw std::bad_array_new_length();
    return static_cast<T*>(heap_ ? detail::shm::allocate_in(*heap_, count * sizeof(T))
                                 : ::operator new(count * sizeof(T), alignment));
  }

  void deallocate(T* data, std::size_t count) noexcept {
    heap_ ? detail::shm::deallocate_in(*heap_, data, count * sizeof(T)) : ::operator delete(data, alignment);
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

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/host.ipp"
#endif
