// A borrowed tensor that is asked for its view whenever one is needed, and a model as a list of them.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/tensor.hpp"

namespace lockstep::detail {

struct tensor_source {
  std::function<tensor_view()> view;
  std::function<void(const tensor_view& value)> create;  // empty unless the traits offer it
  bool is_fixed = false;                                 // a view, which cannot change
};

/// The callable may return a view, or a tensor by reference or as a handle. Two handles share their elements, and two
/// copies do not.
template <class Callable>
tensor_view view_through(Callable& get) {
  auto&& result = get();
  const tensor_view view = view_of(result);
  if constexpr (!std::is_reference_v<decltype(get())> && !std::is_same_v<plain_t<decltype(result)>, tensor_view>) {
    auto&& again = get();
    if (view.size() != 0 && view_of(again).data() != view.data()) {
      throw error(error_kind::usage,
                  "its callable returns a copy of the tensor, which is gone before it can be used; return a reference, "
                  "as in `[&]() -> auto& { return w; }`");
    }
  }
  return view;
}

template <class Tensor>
tensor_source source_of(Tensor&& tensor) {
  using plain = plain_t<Tensor>;
  if constexpr (std::is_same_v<plain, tensor_view>) {
    return {[tensor] { return tensor; }, {}, true};
  } else if constexpr (!is_tensor<plain> && std::is_invocable_v<plain&>) {
    const auto get = std::make_shared<std::decay_t<Tensor>>(std::forward<Tensor>(tensor));
    tensor_source source{[get] { return view_through(*get); }, {}};
    using result = std::invoke_result_t<plain&>;
    if constexpr (std::is_same_v<result, plain_t<result>&> && can_create<plain_t<result>>) {
      source.create = [get](const tensor_view& value) { tensor_traits<plain_t<result>>::create((*get)(), value); };
    }
    return source;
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

/// How a checkpoint finds a `T` again: by its address. An adapter specialises this for a type that programs hold only
/// while they add it, as in a loop over a list of handles.
template <class T, class Enable = void>
struct tensor_keeper {
  static constexpr bool keeps_address = true;

  template <class Tensor>
  static std::function<tensor_view()> keep(Tensor& tensor) {
    return source_of(tensor).view;
  }
};

/// The base of a `tensor_keeper` for a type that only describes memory, as a view does.
struct view_keeper {
  static constexpr bool keeps_address = false;

  template <class Tensor>
  static std::function<tensor_view()> keep(Tensor& tensor) {
    return source_of(view_of(tensor)).view;
  }
};

template <>
struct tensor_keeper<tensor_view> : view_keeper {};

/// How a remote call sends and makes a `T`. An adapter specialises this where it can do better than the traits.
/// It may add `warning(tensor)`: a text that the sender prints once, or null.
template <class T, class Enable = void>
struct tensor_shipping {
  /// What to view: the tensor itself, or a dense copy.
  static const T& dense(const T& tensor) noexcept { return tensor; }  // NOLINT(*-const-ref-from-parameter)

  /// Gives `tensor` the dtype, shape and memory of `like`, as far as its type can. Its elements may be anything.
  static void make(T& tensor, const tensor_view& like) {
    if constexpr (can_create<T>) tensor_traits<T>::create(tensor, like);
  }
};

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

}  // namespace lockstep::detail
