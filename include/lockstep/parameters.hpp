// The list of a model's tensors. It borrows them, and asks where each one is whenever it needs it.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>
#include <unordered_map>
#include <utility>
#include <vector>

#include "lockstep/detail/base/tensor_traits.hpp"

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

class parameters;

namespace detail {

struct tensor_source {
  std::function<tensor_view()> view;
  std::function<void(const tensor_view& value)> create;  // empty unless the traits offer it
};

template <class Tensor>
tensor_source source_of(Tensor&& tensor) {
  using plain = plain_t<Tensor>;
  if constexpr (std::is_same_v<plain, tensor_view>) {
    return {[tensor] { return tensor; }, {}};
  } else if constexpr (!is_tensor<plain> && std::is_invocable_v<plain&>) {
    // The callable may return a view, or a tensor by reference or as a handle.
    return {[get = std::forward<Tensor>(tensor)]() mutable {
              auto&& result = get();
              return view_of(result);
            },
            {}};
  } else {
    static_assert(std::is_lvalue_reference_v<Tensor>,
                  "lockstep::parameters borrows its tensors, so a temporary would dangle: pass a tensor that "
                  "outlives training, a view, or a callable that returns one");
    tensor_source source{[address = &tensor] { return view_of(*address); }, {}};
    if constexpr (can_create<plain> && !std::is_const_v<std::remove_reference_t<Tensor>>) {
      source.create = [address = &tensor](const tensor_view& value) { tensor_traits<plain>::create(*address, value); };
    }
    return source;
  }
}

struct parameter_entry {
  std::string name;
  tensor_source value;
  tensor_source gradient;             // empty for a buffer
  std::vector<tensor_source> tied{};  // the gradient as each further name gave it

  std::size_t names() const noexcept { return 1 + tied.size(); }
};

struct parameter_entries {
  std::vector<parameter_entry> trained;
  std::vector<parameter_entry> buffers;
};

inline parameter_entries& entries_of(parameters& list) noexcept;

}  // namespace detail

/// Each tensor may be an object with `tensor_traits` (borrowed: it must stay where it is, though its
/// data may move), a `tensor_view`, or a callable that returns either. Nothing here communicates.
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

  /// State without a gradient, such as a running mean. Set-up copies rank 0's.
  template <class Value>
  void add_buffer(std::string name, Value&& value) {
    entries_.buffers.push_back({std::move(name), detail::source_of(std::forward<Value>(value)), {}});
  }

  /// The number of slots.
  std::size_t size() const noexcept { return entries_.trained.size(); }

 private:
  friend detail::parameter_entries& detail::entries_of(parameters&) noexcept;

  slot add_entry(detail::parameter_entry entry) {
    const tensor_view value = entry.value.view();
    const auto known = value.size() == 0 ? by_address_.end() : by_address_.find(value.data());
    if (known != by_address_.end()) {
      detail::parameter_entry& first = entries_.trained[known->second];
      const tensor_view first_value = first.value.view();
      if (first_value.data() == value.data() && first_value.size() == value.size()) {
        first.tied.push_back(std::move(entry.gradient));
        return slot(known->second);
      }
    }
    entries_.trained.push_back(std::move(entry));
    if (value.data() != nullptr && value.size() != 0) by_address_[value.data()] = size() - 1;
    return slot(size() - 1);
  }

  detail::parameter_entries entries_;
  std::unordered_map<const void*, std::size_t> by_address_;
};

inline detail::parameter_entries& detail::entries_of(parameters& list) noexcept { return list.entries_; }

}  // namespace lockstep
