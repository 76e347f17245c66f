// A view's layout, as a test and as words.
#pragma once

#include <cstddef>
#include <string>

#include "lockstep/tensor.hpp"

namespace lockstep::detail {

inline bool is_row_major(const tensor_view& view) noexcept {
  std::size_t expected = 1;
  for (std::size_t i = view.dimensions(); i-- > 0; expected *= view.extent(i)) {
    if (view.extent(i) > 1 && view.stride(i) != expected) return false;
  }
  return true;
}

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
