// Embedding tables, of which a step touches few rows. On a GPU, include <lockstep/cuda/rows.cuh> too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "lockstep/communicator.hpp"
#include "lockstep/detail/rows/table_extent.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

class checkpoint;

namespace detail {
template <class Device>
class replicated_rows;
template <class Device>
class sharded_rows;
}  // namespace detail

/// Merges the ranks' gradient rows of a table that every rank holds whole. Its memory and traffic follow the rows
/// touched, never the size of the table.
template <class Transport>
class sparse_reducer {
  using tensor = const detail::any_tensor&;
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  /// Describes the table, which it never sees. Local; the first `reduce` fails the job unless the ranks agree.
  sparse_reducer(const communicator<Transport>& world, std::string name, std::uint64_t rows, std::size_t width,
                 dtype type = dtype::f32);
  sparse_reducer(sparse_reducer&& other) noexcept;
  sparse_reducer& operator=(sparse_reducer&& other) noexcept;
  ~sparse_reducer();

  /// `values` holds one gradient row for each of `indices`, which may repeat, in any order. Both are borrowed.
  /// Every rank must call it, with rows or without, and gets the same bits. It blocks, and waits for a GPU to count the
  /// rows. An index out of range makes every rank throw, and the job may go on.
  sparse_rows reduce(tensor indices, tensor values, const weight& own, options call = {});

  /// Some rank had had SIGTERM when the last `reduce` began; see `job::catch_sigterm`. Local, and the same on every
  /// rank.
  bool stop_requested() const noexcept;

 private:
  std::unique_ptr<detail::replicated_rows<typename Transport::device_type>> state_;
};

/// How many of this rank's rows a resize has left of each kind. They lie in its arrays in this order.
struct resized_rows {
  std::size_t kept = 0;
  std::size_t cloned = 0;
  std::size_t appended = 0;
};

/// What `sharded_table::move_rows` puts in a clone: its parent's row, or zeros. An appended row always gets zeros.
enum class new_rows : std::uint8_t { copied, zero };

/// A table whose rows are dealt to the ranks, so that it may outgrow one device.
///
/// Rank r owns rows r, r + W, r + 2W and so on, which keeps the load even when rows are sorted by frequency.
/// The caller keeps those rows, packed, with their optimizer state beside them; this object routes lookups to the
/// owners and gradients back. Its own memory follows the rows touched, and the rows that its last resize moved.
template <class Transport>
class sharded_table {
  using tensor = const detail::any_tensor&;
  using options = const detail::call_options<typename Transport::stream_type>&;

 public:
  /// `rows` is of the whole table. Local; the first `lookup` fails the job unless the ranks agree.
  sharded_table(const communicator<Transport>& world, std::string name, std::uint64_t rows, std::size_t width,
                dtype type = dtype::f32);
  sharded_table(sharded_table&& other) noexcept;
  sharded_table& operator=(sharded_table&& other) noexcept;
  ~sharded_table();

  /// How many rows the whole table has now. Local.
  std::uint64_t rows() const noexcept { return extent_->rows; }
  /// How many rows this rank owns, which may be none. Local.
  std::size_t local_rows() const noexcept { return extent_->local_rows(); }
  /// Which row of the table is this rank's row `local`. Local.
  std::uint64_t global_row(std::size_t local) const noexcept { return local * extent_->owners + extent_->owner; }

  /// Fills `out` with the table's row for each of `indices`, which may repeat. `shard` is this rank's `local_rows()`
  /// rows. All three are borrowed. Every rank must call it, with indices or without. It blocks, and waits for a GPU to
  /// count the rows. An index out of range makes every rank throw, and the job may go on.
  void lookup(tensor shard, tensor indices, tensor out, options call = {});

  /// Sends the owners `gradients`, one row for each index of the last `lookup`, and returns the merged gradients of
  /// this rank's own rows, indexed as in its shard. Every rank must call it. It blocks like `lookup`.
  sparse_rows reduce(tensor gradients, const weight& own, options call = {});

  /// Prunes, clones and appends rows, and deals them anew. `copies` is borrowed, on the host or the device, and has a
  /// uint8 or boolean for each of this rank's rows: 0 prunes it, 1 keeps it, and n keeps it and adds n - 1 clones. An
  /// undefined view keeps all. The new order is the kept rows, then the clones in their parents' order, then `appended`
  /// fresh rows, on any number of ranks. Follow it with `move_rows` for each array that lies beside the rows.
  /// Every rank must call it, after `reduce` and before the next `lookup`, and it blocks. A wrong argument throws a
  /// usage error and changes nothing; ranks that differ in `appended` fail the job.
  resized_rows resize(tensor copies, std::uint64_t appended = 0, options call = {});

  /// A `resize` that keeps all rows. None moves, so arrays may simply be lengthened instead.
  resized_rows append(std::uint64_t appended, options call = {}) { return resize(tensor_view(), appended, call); }

  /// Fills `to`, of `local_rows()` rows, from `from`, which has this rank's rows as they were before the last `resize`.
  /// Both are borrowed, on the communicator's device, of any one dtype and row width, and must not overlap; else it
  /// throws a usage error. Every rank must call it for the same arrays in the same order, with rows or without; a
  /// difference in width, dtype or `clones` fails the job. It blocks; on a GPU, `to` is filled in stream order.
  void move_rows(tensor from, tensor to, new_rows clones, options call = {});

  /// Which row of the table this rank's row `local`, or its parent, was before the last `resize`; nothing if it was
  /// appended. Local. Throws a usage error if there is no such row, or has been no resize.
  std::optional<std::uint64_t> old_row(std::size_t local) const;
  /// The number that the last `resize` gave row `old` of the table, whoever owns it; nothing if it was pruned. Local.
  /// Throws like `old_row`.
  std::optional<std::uint64_t> new_row(std::uint64_t old) const;

  /// Some rank had had SIGTERM when the last `reduce` began; see `job::catch_sigterm`. Local, and the same on every
  /// rank.
  bool stop_requested() const noexcept;

 private:
  friend class checkpoint;

  std::unique_ptr<detail::sharded_rows<typename Transport::device_type>> state_;
  std::shared_ptr<detail::table_extent> extent_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/sparse.ipp"
#endif
