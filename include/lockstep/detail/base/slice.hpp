// The plain forms in which memory reaches devices and transports, once its checks are done.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/detail/base/dtypes.hpp"
#include "lockstep/detail/base/layout.hpp"
#include "lockstep/detail/base/span.hpp"
#include "lockstep/tensor.hpp"

namespace lockstep::detail {

/// A run of elements. A list of slices stands for their concatenation, with no padding between them.
struct slice {
  void* data = nullptr;
  std::size_t count = 0;
  dtype type = dtype::f32;

  std::size_t bytes() const noexcept { return count * size_of(type); }
  std::byte* at(std::size_t index) const noexcept { return static_cast<std::byte*>(data) + index * size_of(type); }
  bool holds(const void* place) const noexcept {
    return reinterpret_cast<std::uintptr_t>(place) - reinterpret_cast<std::uintptr_t>(data) < bytes();
  }
  slice part(std::size_t offset, std::size_t length) const noexcept { return {at(offset), length, type}; }
};

using slice_list = span<const slice>;

inline slice slice_of(const tensor_view& view) noexcept { return {view.data(), view.size(), view.type()}; }
inline slice_list only(const slice& one) noexcept { return {&one, 1}; }

inline std::size_t total_count(slice_list slices) noexcept {
  std::size_t count = 0;
  for (const slice& each : slices) count += each.count;
  return count;
}

/// Whether the slices are one run of one dtype, in order.
inline bool is_contiguous(slice_list slices) noexcept {
  for (std::size_t i = 1; i < slices.size(); ++i) {
    if (slices[i].type != slices[0].type || slices[i].data != slices[i - 1].at(slices[i - 1].count)) return false;
  }
  return true;
}

/// Appends to `out` the slices that make up elements [begin, end) of a list.
inline void append_range(slice_list slices, std::size_t begin, std::size_t end, std::vector<slice>& out) {
  std::size_t offset = 0;
  for (const slice& each : slices) {
    const std::size_t first = std::max(begin, offset);
    const std::size_t last = std::min(end, offset + each.count);
    if (first < last) out.push_back(each.part(first - offset, last - first));
    offset += each.count;
  }
}

/// Deals a run of elements to the ranks, in order. It borrows world size + 1 rising offsets, from 0.
class partition {
 public:
  explicit partition(span<const std::size_t> offsets) noexcept : offsets_(offsets) {}

  int ranks() const noexcept { return static_cast<int>(offsets_.size()) - 1; }
  std::size_t begin(int rank) const noexcept { return offsets_[static_cast<std::size_t>(rank)]; }
  std::size_t end(int rank) const noexcept { return begin(rank + 1); }
  std::size_t count(int rank) const noexcept { return end(rank) - begin(rank); }
  std::size_t total() const noexcept { return offsets_.back(); }
  slice part_of(const slice& whole, int rank) const noexcept { return whole.part(begin(rank), count(rank)); }

  std::size_t largest() const noexcept {
    std::size_t most = 0;
    for (int rank = 0; rank < ranks(); ++rank) most = std::max(most, count(rank));
    return most;
  }

  bool is_even() const noexcept { return largest() * (offsets_.size() - 1) == total(); }

 private:
  span<const std::size_t> offsets_;
};

/// The partition that gives all `count` elements to `owner`. It borrows `offsets`.
inline partition all_at(int owner, int ranks, std::size_t count, std::vector<std::size_t>& offsets) {
  offsets.assign(static_cast<std::size_t>(ranks) + 1, count);
  std::fill_n(offsets.begin(), owner + 1, 0);
  return partition(offsets);
}

/// Shares of `stride` elements, cut off at `total`. It borrows `offsets`.
inline partition strided(std::size_t stride, int ranks, std::size_t total, std::vector<std::size_t>& offsets) {
  offsets.resize(static_cast<std::size_t>(ranks) + 1);
  for (std::size_t rank = 0; rank < offsets.size(); ++rank) offsets[rank] = std::min(total, rank * stride);
  return partition(offsets);
}

/// How `pack` combines with what the flat buffer holds.
enum class pack_mode : std::uint8_t { assign, add };

/// The extras of `unpack`. Every pointer is to the device's memory, and may be null.
struct unpack_options {
  const double* scale = nullptr;            ///< Multiplies in fp32 or wider; 0 selects zero.
  std::uint32_t* non_finite = nullptr;      ///< Set to 1 if a result is infinite or NaN. Never cleared.
  const std::uint8_t* condition = nullptr;  ///< Where it holds 0, nothing happens.
};

}  // namespace lockstep::detail
