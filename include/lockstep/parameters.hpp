// The list of a model's tensors. It borrows them, and asks where each one is whenever it needs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <utility>

#include "lockstep/detail/base/access.hpp"
#include "lockstep/detail/base/tensor_source.hpp"

namespace lockstep {

/// Names a parameter: its place in the order of `parameters::add`, from 0.
class slot {
 public:
  constexpr slot() noexcept = default;
  constexpr explicit slot(std::size_t index) noexcept : index_(index) {}
  constexpr std::size_t index() const noexcept { return index_; }

  friend constexpr bool operator==(slot a, slot b) noexcept { return a.index_ == b.index_; }
  friend constexpr bool operator!=(slot a, slot b) noexcept { return a.index_ != b.index_; }

 private:
  std::size_t index_ = 0;
};

/// Each tensor may be an object with `tensor_traits` (borrowed: it must stay where it is, though its
/// data may move), a `tensor_view`, or a callable that returns a view, a reference or a handle, but not a copy. Nothing
/// here communicates.
class parameters {
 public:
  /// Every rank adds the same parameters in the same order, best the order of the forward pass. The
  /// gradient may be null until it is needed, and may differ from the value in dtype. Adding the same
  /// value and gradient under a second name ties the two: both get one slot, which is then ready
  /// after one `ready` for each name.
  template <class Value, class Gradient>
  slot add(std::string name, Value&& value, Gradient&& gradient) {
    return add_entry({std::move(name), detail::source_of(std::forward<Value>(value)),
                      detail::source_of(std::forward<Gradient>(gradient))});
  }

  /// The same for a gradient that backward allocates on first use. `allocate()` is called in its place when the
  /// gradient is still null here and another rank has one, as after an empty first share.
  template <class Value, class Gradient, class Allocate>
  slot add(std::string name, Value&& value, Gradient&& gradient, Allocate allocate) {
    detail::tensor_source lazy = detail::source_of(std::forward<Gradient>(gradient));
    lazy.create = [allocate = std::move(allocate)](const tensor_view& /*value*/) mutable { allocate(); };
    return add_entry({std::move(name), detail::source_of(std::forward<Value>(value)), std::move(lazy)});
  }

  /// State without a gradient, such as a running mean. Set-up copies rank 0's.
  template <class Value>
  void add_buffer(std::string name, Value&& value) {
    state_.buffers.push_back({std::move(name), detail::source_of(std::forward<Value>(value)), {}});
  }

  /// The number of slots.
  std::size_t size() const noexcept { return state_.trained.size(); }

 private:
  friend struct detail::access;

  static tensor_view value_of(const detail::parameter_entry& entry) {
    try {
      return entry.value.view();
    } catch (const error& failure) {
      throw error(failure.kind(), detail::concat("parameter '", entry.name, "' cannot be viewed: ", failure.what()));
    }
  }

  slot add_entry(detail::parameter_entry entry) {
    const tensor_view value = value_of(entry);
    const auto address = reinterpret_cast<std::uintptr_t>(value.data());
    const auto known = value.size() == 0 ? by_address_.end() : by_address_.find(address);
    if (known != by_address_.end()) {
      detail::parameter_entry& first = state_.trained[known->second];
      const tensor_view first_value = first.value.view();
      if (first_value.data() == value.data() && first_value.size() == value.size()) {
        first.tied.push_back(std::move(entry.gradient));
        return slot(known->second);
      }
    }
    state_.trained.push_back(std::move(entry));
    if (value.data() != nullptr && value.size() != 0) by_address_[address] = size() - 1;
    return slot(size() - 1);
  }

  detail::parameter_entries state_;
  std::unordered_map<std::uintptr_t, std::size_t> by_address_;
};

}  // namespace lockstep
