// Embedding tables, of which a step touches few rows. On a GPU, include <lockstep/cuda/rows.cuh> too.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "lockstep/communicator.hpp"
#include "lockstep/step.hpp"

namespace lockstep {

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

/// A table whose rows are dealt to the ranks, so that it may outgrow one device.
///
/// Rank r owns rows r, r + W, r + 2W and so on, which keeps the load even when rows are sorted by frequency.
/// The caller keeps those rows, packed, with their optimizer state beside them; this object routes lookups to the
/// owners and gradients back. Its own memory follows the rows touched.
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

  /// How many rows this rank owns, which may be none. Local.
  std::size_t local_rows() const noexcept { return (rows_ + ranks_ - 1 - rank_) / ranks_; }
  /// Which row of the table is this rank's row `local`. Local.
  std::uint64_t global_row(std::size_t local) const noexcept { return local * ranks_ + rank_; }

  /// Fills `out` with the table's row for each of `indices`, which may repeat. `shard` is this rank's `local_rows()`
  /// rows. All three are borrowed. Every rank must call it, with indices or without. It blocks, and waits for a GPU to
  /// count the rows. An index out of range makes every rank throw, and the job may go on.
  void lookup(tensor shard, tensor indices, tensor out, options call = {});

  /// Sends the owners `gradients`, one row for each index of the last `lookup`, and returns the merged gradients of
  /// this rank's own rows, indexed as in its shard. Every rank must call it. It blocks like `lookup`.
  sparse_rows reduce(tensor gradients, const weight& own, options call = {});

  /// Some rank had had SIGTERM when the last `reduce` began; see `job::catch_sigterm`. Local, and the same on every
  /// rank.
  bool stop_requested() const noexcept;

 private:
  std::unique_ptr<detail::sharded_rows<typename Transport::device_type>> state_;
  std::uint64_t rows_;
  std::uint64_t rank_;
  std::uint64_t ranks_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_SEPARATE_COMPILATION
#include "lockstep/detail/api/sparse.ipp"
#endif
