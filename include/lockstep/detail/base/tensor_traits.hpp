// The seam between a user's tensor type and the library.
#pragma once

#include <array>
#include <cstddef>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/tensor.hpp"

namespace lockstep {

/// Specialise this once for each tensor type:
///
///     template <> struct lockstep::tensor_traits<my_tensor> {
///       static auto view(my_tensor& t) { return lockstep::host_view(t.data(), t.size()); }
///     };
///
/// That serves const tensors too, as read-only views; `view` must not change the tensor. An optional
/// `static void create(my_tensor& gradient, const tensor_view& value)` allocates a gradient that is
/// null on this rank when another rank used it.
template <class T, class Enable = void>
struct tensor_traits {};

template <>
struct tensor_traits<tensor_view> {
  static tensor_view view(const tensor_view& tensor) noexcept { return tensor; }
};

template <class T, class Allocator>
struct tensor_traits<std::vector<T, Allocator>, std::enable_if_t<detail::has_dtype<T>>> {
  static tensor_view view(std::vector<T, Allocator>& tensor) noexcept {
    return host_view(tensor.data(), tensor.size());
  }
  static void create(std::vector<T, Allocator>& gradient, const tensor_view& value) { gradient.resize(value.size()); }
};

template <class T, std::size_t Size>
struct tensor_traits<std::array<T, Size>, std::enable_if_t<detail::has_dtype<T>>> {
  static tensor_view view(std::array<T, Size>& tensor) noexcept { return host_view(tensor.data(), Size); }
};

// NOLINTBEGIN(*-avoid-c-arrays)
template <class T, std::size_t Size>
struct tensor_traits<T[Size], std::enable_if_t<detail::has_dtype<T>>> {
  static tensor_view view(T (&tensor)[Size]) noexcept { return host_view(&tensor[0], Size); }
};
// NOLINTEND(*-avoid-c-arrays)

namespace detail {

template <class T>
using plain_t = std::remove_cv_t<std::remove_reference_t<T>>;

template <class T>
using view_result_t = decltype(tensor_traits<T>::view(std::declval<T&>()));

template <class T, class = void>
inline constexpr bool is_tensor = false;
template <class T>
inline constexpr bool is_tensor<T, std::void_t<view_result_t<T>>> = true;

template <class T, class = void>
inline constexpr bool can_create = false;
template <class T>
inline constexpr bool
    can_create<T, std::void_t<decltype(tensor_traits<T>::create(std::declval<T&>(), tensor_view{}))>> = true;

/// Views a tensor through its traits. A const tensor gives a read-only view; a `tensor_view` is
/// like a pointer, and stays as it is.
template <class Tensor>
tensor_view view_of(Tensor& tensor) {
  using plain = std::remove_cv_t<Tensor>;
  static_assert(
      !std::is_pointer_v<plain>,
      "a pointer has no size: pass lockstep::host_view(pointer, size) or lockstep::device_view(pointer, size)");
  static_assert(is_tensor<plain> || std::is_pointer_v<plain>,
                "lockstep does not know this tensor type: specialise lockstep::tensor_traits<T> with "
                "`static auto view(T& t) { return lockstep::host_view(t.data(), t.size()); }`");
  if constexpr (is_tensor<plain>) {
    constexpr bool gives_view = std::is_convertible_v<view_result_t<plain>, tensor_view>;
    static_assert(
        gives_view,
        "lockstep::tensor_traits<T>::view must return lockstep::host_view(...) or lockstep::device_view(...)");
    if constexpr (gives_view) {
      const tensor_view view = tensor_traits<plain>::view(const_cast<plain&>(tensor));
      return std::is_const_v<Tensor> && !std::is_same_v<plain, tensor_view> ? view.as_read_only() : view;
    } else {
      return {};
    }
  } else {
    return {};
  }
}

}  // namespace detail
}  // namespace lockstep
