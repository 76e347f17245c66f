// A tensor's dtype and shape, as files give them.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/base/layout.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

using tensor_shape = std::vector<std::uint64_t>;

inline constexpr const char* boolean_name = "BOOL";

inline const char* stored_name_of(dtype type) noexcept {
  constexpr std::array<const char*, 12> names{"F64", "F32", "F16", "BF16", "I8",  "U8",
                                              "I16", "U16", "I32", "U32",  "I64", "U64"};
  return names[static_cast<std::size_t>(type)];
}

/// Empty for a row-major view.
inline tensor_shape strides_of(const tensor_view& view) {
  tensor_shape strides;
  if (view.size() == 0 || is_row_major(view)) return strides;
  for (std::size_t axis = 0; axis < view.dimensions(); ++axis) strides.push_back(view.stride(axis));
  return strides;
}

/// A tensor's dtype and shape, as a file gives them.
struct tensor_form {
  std::string type;
  tensor_shape shape;

  static tensor_form of(const tensor_view& view) {
    tensor_form form{stored_name_of(view.type()), {}};
    for (std::size_t axis = 0; axis < view.dimensions(); ++axis) form.shape.push_back(view.extent(axis));
    return form;
  }

  /// The number of elements, or UINT64_MAX if that overflows.
  std::uint64_t size() const noexcept {
    if (std::count(shape.begin(), shape.end(), 0U) != 0) return 0;
    std::uint64_t product = 1;
    for (const std::uint64_t extent : shape) product = product > UINT64_MAX / extent ? UINT64_MAX : product * extent;
    return product;
  }

  /// Empty for a dtype that lockstep lacks.
  std::optional<dtype> known_type() const noexcept {
    for (int code = 0; code <= static_cast<int>(dtype::u64); ++code) {
      if (type == stored_name_of(static_cast<dtype>(code))) return static_cast<dtype>(code);
    }
    return {};
  }

  /// The bytes of an element, or 0 for a dtype that lockstep cannot read.
  std::size_t width() const noexcept {
    const std::optional<dtype> known = known_type();
    return known ? size_of(*known) : type == boolean_name ? 1 : 0;
  }

  std::string text() const {
    std::string extents;
    for (const std::uint64_t extent : shape) extents += concat(extents.empty() ? "" : ", ", extent);
    return concat(type, " [", extents, "]");
  }

  /// A flat tensor takes any shape of its size.
  bool accepts_shape(const tensor_form& stored) const noexcept {
    return shape.size() <= 1 ? size() == stored.size() : shape == stored.shape;
  }

  bool accepts(const tensor_form& stored) const noexcept { return type == stored.type && accepts_shape(stored); }
};

}  // namespace lockstep::detail
