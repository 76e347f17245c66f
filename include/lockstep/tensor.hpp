// Your tensors as the library sees them: views, and the traits that make a view of your own type. All of it is local.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "lockstep/dtype.hpp"
#include "lockstep/error.hpp"

namespace lockstep {

enum class memory_kind : std::uint8_t { host, cuda };

namespace detail {

struct booleans;

/// An extent or a stride of any integer type, so that a braced list of them never narrows.
class any_extent {
 public:
  template <class Whole, class = std::enable_if_t<std::is_convertible_v<Whole, std::int64_t> &&  // NOLINT(*-c-arrays)
                                                  !std::is_floating_point_v<Whole>>>
  constexpr any_extent(const Whole& value) : value_(static_cast<std::int64_t>(value)) {}
  constexpr explicit operator std::int64_t() const noexcept { return value_; }

 private:
  std::int64_t value_;
};

}  // namespace detail

/// A dense run of elements, at any alignment. It owns nothing. Make one with `host_view` or `device_view`.
class tensor_view {
 public:
  static constexpr std::size_t max_dimensions = 8;

  /// No tensor: a gradient that does not exist yet, and will have its value's dtype.
  tensor_view() noexcept = default;

  tensor_view(void* data, std::size_t size, dtype type, memory_kind memory) noexcept
      : data_(data), size_(size), type_(type), memory_(memory), defined_(true) {}

  /// A view of const data, which collectives read but refuse to write.
  tensor_view(const void* data, std::size_t size, dtype type, memory_kind memory) noexcept
      : tensor_view(const_cast<void*>(data), size, type, memory) {
    read_only_ = true;
  }

  void* data() const noexcept { return data_; }
  /// The number of elements.
  std::size_t size() const noexcept { return size_; }
  std::size_t size_bytes() const noexcept { return size_ * size_of(type_); }
  dtype type() const noexcept { return type_; }
  memory_kind memory() const noexcept { return memory_; }
  bool read_only() const noexcept { return read_only_; }
  /// False for a default-constructed view.
  bool defined() const noexcept { return defined_; }

  /// A view with no shape has one dimension.
  std::size_t dimensions() const noexcept { return shaped_ ? dimensions_ : 1; }
  std::size_t extent(std::size_t dimension) const noexcept { return shaped_ ? extents_[dimension] : size_; }

  /// The distance in elements between neighbours along a dimension.
  std::size_t stride(std::size_t dimension) const noexcept {
    std::size_t elements = 1;
    for (std::size_t place = shaped_ ? dimensions_ : 0; place > 0 && order_[place - 1] != dimension; --place) {
      elements *= extents_[order_[place - 1]];
    }
    return elements;
  }

  /// The same view with a row-major shape, which set-up compares across ranks.
  /// Throws unless the extents multiply to `size()`.
  template <class Extents = std::initializer_list<detail::any_extent>>
  tensor_view with_shape(const Extents& extents) const {
    tensor_view result = *this;
    result.set_shape(to_axes(extents));
    return result;
  }

  /// The same with strides, in elements. Any dense order is accepted (channels-last, column-major);
  /// gaps and overlaps throw.
  template <class Extents = std::initializer_list<detail::any_extent>,
            class Strides = std::initializer_list<detail::any_extent>>
  tensor_view with_shape(const Extents& extents, const Strides& strides) const {
    tensor_view result = with_shape(extents);
    result.set_strides(to_axes(strides));
    return result;
  }

  tensor_view as_read_only() const noexcept {
    tensor_view result = *this;
    result.read_only_ = true;
    return result;
  }

  /// `size` elements from `offset` on, in memory order and without a shape. Throws if out of range.
  tensor_view subview(std::size_t offset, std::size_t size) const {
    if (offset > size_ || size > size_ - offset) {
      throw error(error_kind::usage,
                  detail::concat("a subview of ", size, " elements from ", offset, " leaves a tensor of ", size_));
    }
    tensor_view result(
        data_ == nullptr ? nullptr : static_cast<void*>(static_cast<char*>(data_) + offset * size_of(type_)), size,
        type_, memory_);
    result.read_only_ = read_only_;
    result.holds_booleans_ = holds_booleans_;
    return result;
  }

 private:
  friend struct detail::booleans;

  struct axes {
    std::array<std::int64_t, max_dimensions> values{};
    std::size_t count = 0;

    std::string text() const {
      std::string out = "[";
      for (std::size_t i = 0; i < count; ++i) out += detail::concat(i == 0 ? "" : ", ", values[i]);
      return out + "]";
    }
  };

  template <class Range>
  static axes to_axes(const Range& range) {
    axes result;
    for (const auto& value : range) {
      if (result.count == max_dimensions) {
        throw error(error_kind::usage, "a shape has at most 8 dimensions; merge some, or leave the shape out");
      }
      result.values[result.count++] = static_cast<std::int64_t>(value);
    }
    return result;
  }

  void set_shape(const axes& shape) {
    std::size_t product = 1;
    bool valid = true;
    for (std::size_t i = 0; i < shape.count; ++i) {
      extents_[i] = static_cast<std::size_t>(shape.values[i]);
      order_[i] = static_cast<std::uint8_t>(i);
      valid = valid && shape.values[i] >= 0 && (extents_[i] == 0 || product <= SIZE_MAX / extents_[i]);
      product *= extents_[i];
    }
    if (!valid || product != size_) {
      throw error(error_kind::usage, detail::concat("the shape ", shape.text(), " does not fit a view of ", size_,
                                                    " elements; the extents must multiply to the size"));
    }
    dimensions_ = static_cast<std::uint8_t>(shape.count);
    shaped_ = true;
  }

  void set_strides(const axes& strides) {
    bool dense = strides.count == dimensions_;
    if (dense && size_ > 1) {
      // A dimension of extent 1 may have any stride, so it keeps its place while the others are sorted.
      for (std::size_t i = 0; i < dimensions_; ++i) {
        for (std::size_t j = i + 1; j < dimensions_; ++j) {
          if (extents_[order_[i]] > 1 && extents_[order_[j]] > 1 &&
              strides.values[order_[j]] > strides.values[order_[i]]) {
            std::swap(order_[i], order_[j]);
          }
        }
      }
      for (std::size_t i = 0; i < dimensions_; ++i) {
        dense = dense && (extents_[i] == 1 || static_cast<std::size_t>(strides.values[i]) == stride(i));
      }
    }
    if (!dense) {
      throw error(error_kind::usage,
                  detail::concat("the strides ", strides.text(), " leave gaps or overlaps in a tensor of ", size_,
                                 " elements; pass a dense tensor, or one view per dense part"));
    }
  }

  void* data_ = nullptr;
  std::size_t size_ = 0;
  dtype type_ = dtype::f32;
  memory_kind memory_ = memory_kind::host;
  bool defined_ = false;
  bool read_only_ = false;
  bool holds_booleans_ = false;
  bool shaped_ = false;
  std::uint8_t dimensions_ = 0;
  std::array<std::uint8_t, max_dimensions> order_{};  // dimensions, from the largest stride to the smallest
  std::array<std::size_t, max_dimensions> extents_{};
};

/// Views `size` elements of host memory, whose dtype is known only at run time.
template <class T>
tensor_view host_view(T* data, std::size_t size, dtype type) noexcept {
  return {data, size, type, memory_kind::host};
}

/// Views `size` elements of host memory.
template <class T>
tensor_view host_view(T* data, std::size_t size) noexcept {
  return host_view(data, size, detail::dtype_of<T>());
}

/// Views `size` elements on the communicator's GPU, whose dtype is known only at run time.
template <class T>
tensor_view device_view(T* data, std::size_t size, dtype type) noexcept {
  return {data, size, type, memory_kind::cuda};
}

/// Views `size` elements on the communicator's GPU.
template <class T>
tensor_view device_view(T* data, std::size_t size) noexcept {
  return device_view(data, size, detail::dtype_of<T>());
}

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

/// An adapter's booleans are bytes to everything but a sum, which would leave bytes that are neither 0 nor 1.
struct booleans {
  static tensor_view mark(tensor_view bytes) noexcept {
    bytes.holds_booleans_ = true;
    return bytes;
  }
  static bool are_in(const tensor_view& view) noexcept { return view.holds_booleans_; }
  static reduce_op reduction_of(const tensor_view& view, reduce_op op) noexcept {
    return view.holds_booleans_ && op == reduce_op::sum ? reduce_op::max : op;
  }
};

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

/// A borrowed tensor, and its name in a file. Write it as `{"w", tensor}`.
struct named_view {
  /// `tensor` is anything with `tensor_traits`, and must outlive this.
  template <class Tensor>
  named_view(std::string tensor_name, Tensor& tensor) : name(std::move(tensor_name)), view(detail::view_of(tensor)) {}
  named_view(std::string tensor_name, const tensor_view& tensor) : name(std::move(tensor_name)), view(tensor) {}

  std::string name;
  tensor_view view;
};

}  // namespace lockstep
