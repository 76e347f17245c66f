// Compiles as it stands. Each macro makes one mistake, for which meson.build gives the message that a user must see.
#include "lockstep/tensor.hpp"

struct my_half {
  std::uint16_t bits;
};

struct my_tensor {
  my_half* data;
  std::size_t size;
};

#ifndef UNKNOWN_ELEMENT
template <>
struct lockstep::dtype_traits<my_half> {
#ifdef WRONG_ELEMENT_SIZE
  static constexpr dtype value = dtype::f32;
#else
  static constexpr dtype value = dtype::f16;
#endif
};
#endif

#ifndef NO_TRAITS
template <>
struct lockstep::tensor_traits<my_tensor> {
#if defined(WRONG_RESULT)
  static auto view(my_tensor& t) { return t.data; }
#elif defined(VIEW_NOT_STATIC)
  auto view(my_tensor& t) { return lockstep::host_view(t.data, t.size); }
#else
  static auto view(my_tensor& t) { return lockstep::host_view(t.data, t.size); }
#endif
};
#endif

lockstep::tensor_view use(my_tensor& tensor) {
#ifdef BARE_POINTER
  return lockstep::detail::view_of(tensor.data);
#else
  return lockstep::detail::view_of(tensor);
#endif
}
