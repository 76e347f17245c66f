// What sparse rows and sharded tables ask of a device. All pointers are to the device's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lockstep/detail/base/attributes.hpp"
#include "lockstep/detail/base/dtypes.hpp"

namespace lockstep::detail {

/// Turns row indices into sort keys. With rows dealt in turn to `ways` owners, each owner's keys form one range.
struct row_keys {
  const void* indices = nullptr;
  dtype type = dtype::u64;
  std::uint64_t rows = 0;
  std::uint64_t ways = 1;
  std::uint64_t rows_per_way = 0;
  std::uint64_t base = 0;  ///< Subtracted from each index.

  /// The key of every index that is out of range. It sorts last.
  LOCKSTEP_DETAIL_HOST_DEVICE std::uint64_t invalid() const noexcept { return ways * rows_per_way; }

  unsigned bits() const noexcept {
    unsigned count = 1;
    while ((invalid() >> count) != 0) ++count;
    return count;
  }

  /// A negative index comes out as 2^64 less its magnitude.
  LOCKSTEP_DETAIL_HOST_DEVICE std::uint64_t index(std::size_t i) const noexcept {
    if (type == dtype::i32) return static_cast<std::uint64_t>(std::int64_t{read<std::int32_t>(i)});
    return type == dtype::u32 ? read<std::uint32_t>(i) : read<std::uint64_t>(i);
  }

  LOCKSTEP_DETAIL_HOST_DEVICE std::uint64_t operator()(std::size_t i) const noexcept {
    const std::uint64_t row = index(i) - base;
    if (row >= rows) return invalid();
    return ways == 1 ? row : row % ways * rows_per_way + row / ways;
  }

  template <class T>
  LOCKSTEP_DETAIL_HOST_DEVICE T read(std::size_t i) const noexcept {
    T value;
    memcpy(&value, static_cast<const char*>(indices) + i * sizeof value, sizeof value);
    return value;
  }
};

/// n positions, grouped by key. Keys rise from group to group, and positions rise within a group.
struct row_groups {
  std::uint64_t* count = nullptr;     ///< Of groups.
  std::uint64_t* keys = nullptr;      ///< Of each group.
  std::uint32_t* starts = nullptr;    ///< Where each group begins in `members`; then n.
  std::uint32_t* members = nullptr;   ///< The positions, group by group.
  std::uint32_t* group_of = nullptr;  ///< For each position.
};

/// Row i of `out` is the sum, in order, of `*scale` times the rows in group `first + i`. A scale of 0 selects zero.
struct row_merge {
  row_groups groups;
  std::size_t first = 0;
  std::size_t count = 0;
  std::size_t width = 0;
  const void* values = nullptr;
  dtype value_type = dtype::f32;
  const double* scale = nullptr;  ///< Null for 1.
  void* out = nullptr;
  dtype sum_type = dtype::f32;            ///< fp32 or fp64.
  const std::uint32_t* places = nullptr;  ///< If given, the sum goes to row `places[i]` instead.
  /// A group may have one position from here on, which is not in `values`: its term is in `out` already.
  std::uint32_t first_resident = UINT32_MAX;
};

/// Row `to_rows[i]` of `to` becomes row `from_rows[i]` of `from`, for each i below `count`. A null list stands for i.
struct row_copy {
  const void* from = nullptr;
  const std::uint64_t* from_rows = nullptr;
  void* to = nullptr;
  const std::uint64_t* to_rows = nullptr;
  std::size_t count = 0;
  std::size_t row_bytes = 0;

  LOCKSTEP_DETAIL_HOST_DEVICE const char* source(std::size_t i) const noexcept {
    return static_cast<const char*>(from) + (from_rows != nullptr ? from_rows[i] : i) * row_bytes;
  }
  LOCKSTEP_DETAIL_HOST_DEVICE char* target(std::size_t i) const noexcept {
    return static_cast<char*>(to) + (to_rows != nullptr ? to_rows[i] : i) * row_bytes;
  }
};

/// Specialised for each device. Its calls are made inside a task, and run in order:
///
///     void group(const row_keys&, std::size_t n, const row_groups& out);
///     void merge(const row_merge&);
///     void gather(Source source, std::size_t n, std::size_t row_bytes, void* out);  // row i from source(i)
///     void copy(const row_copy&);
///
/// A `Source` also has `address_bits()`: its base addresses or-ed together, from which a GPU picks its word size.
template <class Device>
class row_engine {
  static_assert(sizeof(Device) == 0, "for sparse rows or a sharded table on a GPU, include <lockstep/cuda/rows.cuh>");
};

/// Calls `visitor(type_tag<Value>, type_tag<Sum>)` for a merge's two dtypes.
template <class Visitor>
void visit_merge_types(const row_merge& merge, const Visitor& visitor) {
  visit_floating(merge.value_type, [&](auto value) {
    merge.sum_type == dtype::f64 ? visitor(value, type_tag<double>{}) : visitor(value, type_tag<float>{});
  });
}

}  // namespace lockstep::detail
