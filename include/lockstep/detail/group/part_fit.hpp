// Whether one rank's tensor lies in the whole of a gather or a scatter as their shapes suggest.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "lockstep/detail/base/layout.hpp"

namespace lockstep::detail {

/// Collectives put parts one after another in memory. From the best case to the worst:
enum class part_fit : std::uint8_t {
  agrees,
  doubtful,  ///< The shapes suggest something else, but a program may mean to reinterpret the memory.
  differs,   ///< Part and whole have the same axes in different orders.
};

/// What ranks compare of their parts. With a single row or column, one rank's part may seem to have another order.
inline axis_order order_of_part(const tensor_view& part) noexcept {
  for (std::size_t axis = 0; axis < part.dimensions(); ++axis) {
    if (part.extent(axis) == 1) return any_order;
  }
  return order_of(part);
}

/// If `whole` is parts joined along its axis `grown`, which with `is_new` the parts lack. Nothing if the shapes say no.
inline std::optional<part_fit> fit_along(const tensor_view& part, const tensor_view& whole, std::size_t grown,
                                         bool is_new) noexcept {
  const auto in_whole = [&](std::size_t axis) { return is_new && axis >= grown ? axis + 1 : axis; };
  part_fit fit = part_fit::agrees;
  for (std::size_t axis = 0; axis < part.dimensions(); ++axis) {
    const std::size_t there = in_whole(axis);
    if (there != grown && part.extent(axis) != whole.extent(there)) return std::nullopt;
    if (part.extent(axis) == 1 || whole.extent(there) == 1) continue;
    const bool grows = whole.extent(grown) != (is_new ? 1 : part.extent(grown));
    if (grows && whole.stride(there) > whole.stride(grown)) fit = std::max(fit, part_fit::doubtful);
    for (std::size_t other = 0; other < axis; ++other) {
      if (part.extent(other) == 1 || whole.extent(in_whole(other)) == 1) continue;
      const bool is_outer = part.stride(other) > part.stride(axis);
      if (is_outer != (whole.stride(in_whole(other)) > whole.stride(there))) fit = part_fit::differs;
    }
  }
  return fit;
}

/// The elements in one slice along the axis that lies outermost in memory.
inline std::size_t outer_stride(const tensor_view& view) noexcept {
  std::size_t largest = 1;
  for (std::size_t axis = 0; axis < view.dimensions(); ++axis) {
    if (view.extent(axis) > 1) largest = std::max(largest, view.stride(axis));
  }
  return largest;
}

inline part_fit fit_of(const tensor_view& part, const tensor_view& whole) noexcept {
  const axis_order inner = order_of(part);
  const axis_order outer = order_of(whole);
  const bool is_permuted = inner > row_major || outer > row_major;
  if (part.size() == 0 || whole.size() == 0 || (!is_permuted && (inner == any_order || outer == any_order))) {
    return part_fit::agrees;
  }
  std::optional<part_fit> best;
  const bool is_stack = whole.dimensions() == part.dimensions() + 1;
  for (std::size_t axis = 0; axis < whole.dimensions() && (is_stack || whole.dimensions() == part.dimensions());
       ++axis) {
    if (const auto fit = fit_along(part, whole, axis, is_stack)) best = std::min(*fit, best.value_or(*fit));
  }
  if (best) return *best;
  const std::size_t slice = outer_stride(whole);
  const bool fills_slices =
      slice == part.size() || (inner == any_order ? part.size() % slice == 0 : slice == outer_stride(part));
  return !is_permuted || fills_slices ? part_fit::agrees : part_fit::doubtful;
}

}  // namespace lockstep::detail
