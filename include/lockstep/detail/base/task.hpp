// Work for a device's queue. It is plain data, so that queueing it allocates nothing.
#pragma once

#include <cstddef>

namespace lockstep::detail {

struct task {
  void (*run)(void* context, std::size_t index) = nullptr;
  void* context = nullptr;
  std::size_t index = 0;

  void operator()() const { run(context, index); }
};

/// A task that calls `(owner.*Method)(index)`. The owner must outlive it.
template <auto Method, class Owner>
task task_of(Owner& owner, std::size_t index = 0) noexcept {
  return {[](void* context, std::size_t i) { (static_cast<Owner*>(context)->*Method)(i); }, &owner, index};
}

}  // namespace lockstep::detail
