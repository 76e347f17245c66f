// A view's layout, as a test and as words.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

inline bool is_row_major(const tensor_view& view) noexcept {
  std::size_t expected = 1;
  for (std::size_t i = view.dimensions(); i-- > 0; expected *= view.extent(i)) {
    if (view.extent(i) > 1 && view.stride(i) != expected) return false;
  }
  return true;
}

/// The order in which a view's axes lie in memory. Axes of one element do not count.
using axis_order = std::uint16_t;
/// A flat view states no order, and so agrees with any.
inline constexpr axis_order any_order = 0;
inline constexpr axis_order row_major = 1;

constexpr bool orders_agree(axis_order a, axis_order b) noexcept { return a == b || a == any_order || b == any_order; }

/// Numbers the permutations of the axes, from `row_major` on.
inline axis_order order_of(const tensor_view& view) noexcept {
  if (view.dimensions() < 2 || view.size() == 0) return any_order;
  std::array<std::size_t, tensor_view::max_dimensions> strides{};
  std::size_t axes = 0;
  for (std::size_t i = 0; i < view.dimensions(); ++i) {
    if (view.extent(i) > 1) strides[axes++] = view.stride(i);
  }
  if (axes < 2) return any_order;
  std::size_t number = 0;
  for (std::size_t i = 0; i < axes; ++i) {
    number *= axes - i;
    for (std::size_t later = i + 1; later < axes; ++later) number += strides[later] > strides[i] ? 1U : 0U;
  }
  return static_cast<axis_order>(row_major + number);
}

/// One order that stands for those of a list of tensors. It is `row_major` unless one is permuted.
class order_digest {
 public:
  void add(std::size_t index, axis_order order) noexcept { sum_ += order > row_major ? fold(index, order) : 0; }
  axis_order value() const noexcept { return sum_ == 0 ? row_major : static_cast<axis_order>(2 + sum_ % 65534); }

 private:
  std::uint64_t sum_ = 0;
};

/// "fp32 [512, 784]", with the strides where they are not row-major.
inline std::string describe(const tensor_view& view) {
  std::string extents;
  std::string strides;
  for (std::size_t i = 0; i < view.dimensions(); ++i) {
    extents += concat(i == 0 ? "" : ", ", view.extent(i));
    strides += concat(i == 0 ? "" : ", ", view.stride(i));
  }
  return concat(name_of(view.type()), " [", extents, "]", is_row_major(view) ? "" : " with strides [" + strides + "]");
}

constexpr const char* describe(memory_kind memory) noexcept {
  return memory == memory_kind::host ? "host memory" : "GPU memory";
}

}  // namespace lockstep::detail
