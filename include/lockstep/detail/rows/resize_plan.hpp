// Where one resize of a sharded table puts each row, as one rank needs to know it. It is all on the host.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "lockstep/detail/rows/table_extent.hpp"

namespace lockstep::detail {

/// Local rows for each peer. The sender and the receiver list the rows between them in the same order.
using rows_by_peer = std::vector<std::vector<std::uint64_t>>;

struct row_route {
  rows_by_peer sent;      ///< Numbered as before the resize.
  rows_by_peer received;  ///< Numbered as after it.
  std::uint64_t sent_count = 0;
  std::uint64_t received_count = 0;
};

/// The new order is the survivors, then the clones, then the appended rows. Rows before the first that is pruned stay
/// in place, and are in no route.
class resize_plan {
 public:
  resize_plan(const table_extent& before, std::uint64_t survivors, std::uint64_t clones, std::uint64_t appended)
      : before_(before),
        first_clone_(survivors),
        first_appended_(survivors + clones),
        rows_(survivors + clones + appended),
        next_clone_(survivors) {
    if (only_appends()) {
      in_place_ = survivors;
      return;
    }
    for (row_route* route : {&survivors_, &clones_}) {
      route->sent.resize(before.owners);
      route->received.resize(before.owners);
    }
    origins_.resize(local(first_appended_));
    survived_.reserve(2 * (before.rows / 64 + 1));
  }

  /// Then the plan is complete without `add`.
  bool only_appends() const noexcept { return first_clone_ == before_.rows && first_appended_ == before_.rows; }

  /// For each old row in turn: row `local_row` of `owner`.
  void add(std::uint64_t owner, std::uint64_t local_row, std::uint8_t copies) {
    const std::uint64_t row = local_row * before_.owners + owner;
    if (row % 64 == 0) survived_.insert(survived_.end(), {next_survivor_, 0});
    if (copies == 0) return;
    survived_.back() |= std::uint64_t{1} << row % 64;
    const std::uint64_t target = next_survivor_++;
    if (target == row) {
      ++in_place_;
    } else {
      route(survivors_, owner, local_row, target);
    }
    for (unsigned clone = 1; clone < copies; ++clone) route(clones_, owner, local_row, next_clone_++);
  }

  std::uint64_t old_rows() const noexcept { return before_.rows; }
  std::uint64_t rows() const noexcept { return rows_; }
  bool moves_rows() const noexcept { return in_place_ != first_appended_; }
  const row_route& survivors() const noexcept { return survivors_; }
  const row_route& clones() const noexcept { return clones_; }

  // Counts of this rank's rows.
  std::size_t local_before() const noexcept { return before_.local_rows(); }
  std::size_t local_in_place() const noexcept { return local(in_place_); }
  std::size_t local_survivors() const noexcept { return local(first_clone_); }
  std::size_t local_with_origin() const noexcept { return local(first_appended_); }
  std::size_t local_after() const noexcept { return local(rows_); }

  std::optional<std::uint64_t> origin(std::size_t local_row) const noexcept {
    if (local_row < local_in_place()) return local_row * before_.owners + before_.owner;
    if (local_row >= local_with_origin()) return std::nullopt;
    return origins_[local_row];
  }

  std::optional<std::uint64_t> renumbered(std::uint64_t row) const noexcept {
    if (row < in_place_) return row;
    const std::uint64_t bits = survived_[row / 64 * 2 + 1];
    const std::uint64_t own = std::uint64_t{1} << row % 64;
    if ((bits & own) == 0) return std::nullopt;
    return survived_[row / 64 * 2] + static_cast<std::uint64_t>(__builtin_popcountll(bits & (own - 1)));
  }

 private:
  std::size_t local(std::uint64_t rows) const noexcept { return rows_dealt(rows, before_.owner, before_.owners); }

  void route(row_route& way, std::uint64_t owner, std::uint64_t local_row, std::uint64_t target) {
    const std::uint64_t new_owner = target % before_.owners;
    if (owner == before_.owner) {
      way.sent[new_owner].push_back(local_row);
      ++way.sent_count;
    }
    if (new_owner == before_.owner) {
      way.received[owner].push_back(target / before_.owners);
      ++way.received_count;
      origins_[target / before_.owners] = local_row * before_.owners + owner;
    }
  }

  table_extent before_;
  std::uint64_t in_place_ = 0;
  std::uint64_t first_clone_;
  std::uint64_t first_appended_;
  std::uint64_t rows_;
  std::uint64_t next_survivor_ = 0;
  std::uint64_t next_clone_;
  row_route survivors_;
  row_route clones_;
  std::vector<std::uint64_t> origins_;   // by local row, for those that arrive
  std::vector<std::uint64_t> survived_;  // for each 64 old rows: the survivors before them, and a bit for each
};

}  // namespace lockstep::detail
