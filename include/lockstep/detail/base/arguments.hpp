// The argument types of collectives. Users never name them: tensors and streams convert to them.
#pragma once

#include <optional>
#include <type_traits>

#include "lockstep/detail/base/tensor_traits.hpp"
#include "lockstep/detail/control/call.hpp"

namespace lockstep::detail {

/// Any tensor that has `tensor_traits`.
struct any_tensor : tensor_view {
  template <class Tensor, class = std::enable_if_t<!std::is_same_v<plain_t<Tensor>, any_tensor>>>
  any_tensor(Tensor&& tensor) : tensor_view(view_of(tensor)) {}  // NOLINT(*-forwarding-reference-overload)
};

/// The last argument of a call: nothing, or a stream to use instead of the communicator's. It also
/// notes where the call was made, for errors to quote.
template <class Stream>
struct call_options {
  call_options(const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept : site{file, line} {}
  call_options(Stream on, const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept
      : stream(on), site{file, line} {}

  std::optional<Stream> stream;
  call_site site;
};

}  // namespace lockstep::detail
