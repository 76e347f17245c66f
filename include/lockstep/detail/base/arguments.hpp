// The argument types of collectives. Users never name them: tensors and streams convert to them.
#pragma once

#include <optional>
#include <type_traits>

#include "lockstep/detail/base/call_site.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// The caller's side of the host has no queue: its work is done when its call returns.
struct no_stream {};

/// Any tensor that has `tensor_traits`.
struct any_tensor : tensor_view {
  template <class Tensor, class = std::enable_if_t<!std::is_same_v<plain_t<Tensor>, any_tensor>>>
  any_tensor(Tensor&& tensor) : tensor_view(view_of(tensor)) {}  // NOLINT(*-forwarding-reference-overload)
};

/// Numbers as they are, and anything else as bytes.
template <class T>
tensor_view view_of_values(T* values, std::size_t count) noexcept {
  static_assert(std::is_trivially_copyable_v<T>, "only a trivially copyable value can travel between ranks");
  if constexpr (has_dtype<T>) {
    return host_view(values, count);
  } else {
    return host_view(values, count * sizeof(T), dtype::u8);
  }
}

/// The last argument of a call: nothing, or a stream to use instead of the communicator's. It also
/// notes where the call was made, for errors to quote.
template <class Stream>
struct call_options {
  call_options(const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept : site{file, line} {}
  call_options(Stream on, const char* file = __builtin_FILE(), int line = __builtin_LINE()) noexcept
      : stream(on), site{file, line} {}

  std::optional<Stream> stream;
  call_site site;
  purpose reason = purpose::user;
};

}  // namespace lockstep::detail
