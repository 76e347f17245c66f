// A borrowed tensor that is asked for its view whenever one is needed, and a model as a list of them.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/tensor.hpp"

namespace lockstep::detail {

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

}  // namespace lockstep::detail
