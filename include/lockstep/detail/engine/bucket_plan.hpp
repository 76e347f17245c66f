// Cuts tensors into buckets. The plan is a pure function of sizes, dtypes and order, so every rank
// makes the same one without talking.
#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/base/sort.hpp"

namespace lockstep::detail {

struct planned_tensor {
  std::size_t count = 0;
  dtype type = dtype::f32;        ///< Of what is reduced.
  dtype value_type = dtype::f32;  ///< Buckets do not mix these either, so that they can carry weights too.
  axis_order order = any_order;   ///< The value's, as are the dimensions. Neither plays a part in the plan.
  std::uint8_t dimensions = 1;
};

struct bucket_piece {
  std::size_t tensor = 0;
  std::size_t offset = 0;
  std::size_t count = 0;

  bool operator<(const bucket_piece& other) const noexcept { return tensor < other.tensor; }
};

struct bucket {
  dtype type = dtype::f32;
  dtype value_type = dtype::f32;
  std::size_t count = 0;
  std::vector<bucket_piece> pieces;  ///< By rising tensor, so that a bucket in an arena is one run.
};

using bucket_plan = std::vector<bucket>;

inline constexpr std::size_t max_bucket_pieces = 2048;

inline std::vector<std::size_t> reverse_order(std::size_t tensors) {
  std::vector<std::size_t> order(tensors);
  for (std::size_t i = 0; i < tensors; ++i) order[i] = tensors - 1 - i;
  return order;
}

/// `order` lists every tensor once, as they become ready. The first bucket is at most 1 MiB, so that
/// communication starts early. Tensors are split from their ends, at multiples of 64 elements. If it
/// `hurries`, a first bucket that is a quarter full does not wait for part of a tensor.
LOCKSTEP_DETAIL_COLD inline bucket_plan plan_buckets(span<const planned_tensor> tensors, span<const std::size_t> order,
                                                     std::size_t bucket_bytes,
                                                     std::size_t most_pieces = max_bucket_pieces,
                                                     bool hurries = false) {
  constexpr std::size_t first_bucket_bytes = std::size_t{1} << 20U;
  constexpr std::size_t split_multiple = 64;
  bucket_plan plan;
  std::vector<bucket> open;  // one for each pair of dtypes, the least recently used first
  const auto close = [&](bucket& full) {
    sort_for_set_up(full.pieces);
    plan.push_back(std::exchange(full, bucket{full.type, full.value_type, 0, {}}));
  };

  for (const std::size_t index : order) {
    const planned_tensor& tensor = tensors[index];
    std::size_t place = 0;
    while (place < open.size() && (open[place].type != tensor.type || open[place].value_type != tensor.value_type))
      ++place;
    if (place == open.size()) open.push_back({tensor.type, tensor.value_type, 0, {}});
    for (; place + 1 < open.size(); ++place) std::swap(open[place], open[place + 1]);
    bucket& filling = open.back();

    for (std::size_t left = tensor.count; left != 0;) {
      const std::size_t bytes = plan.empty() ? std::min(bucket_bytes, first_bucket_bytes) : bucket_bytes;
      const std::size_t capacity = std::max(bytes / size_of(tensor.type), split_multiple);
      std::size_t room = capacity - std::min(capacity, filling.count);
      if (hurries && plan.empty() && left > room && filling.count >= capacity / 4) room = 0;
      const std::size_t offset = left <= room ? 0 : std::min(left, round_up(left - room, split_multiple));
      if (offset != left) filling.pieces.push_back({index, offset, left - offset});
      filling.count += left - offset;
      if (offset != 0 || filling.count >= capacity || filling.pieces.size() == most_pieces) close(filling);
      left = offset;
    }
  }
  for (bucket& rest : open) {
    if (rest.count != 0) close(rest);
  }
  return plan;
}

/// Replaces `out` with a bucket's slices, given each whole tensor. A null tensor gives null slices.
inline void slices_of(const bucket& planned, span<const slice> tensors, std::vector<slice>& out) {
  out.clear();
  for (const bucket_piece& piece : planned.pieces) {
    const slice& whole = tensors[piece.tensor];
    out.push_back(whole.data == nullptr ? slice{nullptr, piece.count, whole.type}
                                        : whole.part(piece.offset, piece.count));
  }
}

}  // namespace lockstep::detail
