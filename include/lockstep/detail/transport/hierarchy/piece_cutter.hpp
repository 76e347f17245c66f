// Cuts a collective's data into the pieces that go through the pipeline.
//
// Each member owns a range of the elements. Piece k has the k-th cell of every member's range, so that each piece keeps
// all hosts and all lanes busy. A member beyond the lanes has its cells carried by the lane of its index, modulo the
// lanes. The cells that one lane carries for one host form a block.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "lockstep/detail/base/slice.hpp"
#include "lockstep/detail/transport/hierarchy/host_map.hpp"

namespace lockstep::detail {

/// Some of a piece's cells, in the order of the host's members that hold them.
struct piece_layout {
  std::vector<slice> slices;
  std::vector<std::size_t> offsets;  ///< In elements: where each local member's share begins, and the end.

  partition shares() const noexcept { return partition(offsets); }
};

class piece_cutter {
 public:
  piece_cutter(const host_map& hosts, int ranks) : hosts_(hosts), offsets_(static_cast<std::size_t>(ranks) + 1) {}

  /// Without `owners`, the members of the lanes get even shares. It borrows the slices.
  void reset(slice_list data, std::optional<partition> owners, std::size_t element_bytes) {
    data_ = data;
    ends_.clear();
    std::size_t count = 0;
    for (const slice& each : data) ends_.push_back(count += each.count);
    owners ? copy_owners(*owners) : share_evenly(count);
    std::size_t owning = 0;
    for (int member = 0; member < this->owners().ranks(); ++member)
      owning += this->owners().count(member) != 0 ? 1U : 0U;
    const std::size_t cell_bytes = lane_bytes * std::min(hosts_.lanes(), owning) / std::max<std::size_t>(owning, 1);
    cell_ = round_up<std::size_t>(std::max(cell_bytes, least_cell_bytes) / element_bytes, 64);
  }

  std::size_t pieces() const noexcept { return divide_rounding_up(owners().largest(), cell_); }
  /// How far into its range a member's cell of this piece begins.
  std::size_t done_before(std::size_t piece) const noexcept { return piece * cell_; }

  std::size_t cell_count(std::size_t piece, int member) const noexcept {
    const std::size_t owned = owners().count(member);
    return std::min(cell_, owned - std::min(owned, done_before(piece)));
  }

  void append_cell(std::size_t piece, int member, std::vector<slice>& out) const {
    std::size_t at = owners().begin(member) + done_before(piece);
    const std::size_t end = at + cell_count(piece, member);
    for (auto index = static_cast<std::size_t>(std::upper_bound(ends_.begin(), ends_.end(), at) - ends_.begin());
         at < end; ++index) {
      const std::size_t count = std::min(end, ends_[index]) - at;
      if (count != 0) out.push_back(data_[index].part(at - (ends_[index] - data_[index].count), count));
      at += count;
    }
  }

  /// Appends a lane's blocks for the hosts that are [first, end) ahead, and returns how many elements they have.
  std::size_t append_blocks(std::size_t piece, std::size_t lane, std::size_t first, std::size_t end,
                            std::vector<slice>& out) const {
    std::size_t count = 0;
    for (std::size_t distance = first; distance < end; ++distance) {
      for_each_member(lane, distance, [&](int member) {
        append_cell(piece, member, out);
        count += cell_count(piece, member);
      });
    }
    return count;
  }

  /// Where each of a lane's blocks begins among them, and their end.
  void list_blocks(std::size_t piece, std::size_t lane, std::vector<std::size_t>& offsets) const {
    offsets.assign(1, 0);
    for (std::size_t distance = 0; distance < hosts_.hosts(); ++distance) {
      offsets.push_back(offsets.back());
      for_each_member(lane, distance, [&](int member) { offsets.back() += cell_count(piece, member); });
    }
  }

  /// The blocks from `first` on, each held by its lane's member.
  void lay_out_by_lane(std::size_t piece, std::size_t first, piece_layout& out) const {
    lay_out(out, [&](std::size_t lane) {
      return lane < hosts_.lanes() ? append_blocks(piece, lane, first, hosts_.hosts(), out.slices) : 0;
    });
  }

  /// This host's cells, each held by its owner.
  void lay_out_by_owner(std::size_t piece, piece_layout& out) const {
    lay_out(out, [&](std::size_t local) {
      append_cell(piece, hosts_.local()[local], out.slices);
      return cell_count(piece, hosts_.local()[local]);
    });
  }

 private:
  /// What a lane carries in one piece: enough for long messages, and little enough to stay in the cache.
  static constexpr std::size_t lane_bytes = std::size_t{256} << 10U;
  static constexpr std::size_t least_cell_bytes = std::size_t{8} << 10U;

  partition owners() const noexcept { return partition(offsets_); }

  void copy_owners(partition given) noexcept {
    for (int member = 0; member < given.ranks(); ++member)
      offsets_[static_cast<std::size_t>(member) + 1] = given.end(member);
  }

  void share_evenly(std::size_t count) noexcept {
    const std::size_t share = round_up<std::size_t>(divide_rounding_up(count, hosts_.hosts() * hosts_.lanes()), 64);
    std::fill(offsets_.begin(), offsets_.end(), 0);
    for (std::size_t distance = 0; distance < hosts_.hosts(); ++distance) {
      for (std::size_t lane = 0; lane < hosts_.lanes(); ++lane)
        offsets_[static_cast<std::size_t>(hosts_.ahead(distance)[lane]) + 1] = share;
    }
    for (std::size_t member = 1; member < offsets_.size(); ++member)
      offsets_[member] = std::min(count, offsets_[member - 1] + offsets_[member]);
  }

  template <class Visit>
  void for_each_member(std::size_t lane, std::size_t distance, const Visit& visit) const {
    const std::vector<int>& members = hosts_.ahead(distance);
    for (std::size_t index = lane; index < members.size(); index += hosts_.lanes()) visit(members[index]);
  }

  template <class AppendShare>
  void lay_out(piece_layout& out, const AppendShare& append_share) const {
    out.slices.clear();
    out.offsets.assign(1, 0);
    for (std::size_t local = 0; local < hosts_.local().size(); ++local)
      out.offsets.push_back(out.offsets.back() + append_share(local));
  }

  const host_map& hosts_;
  std::vector<std::size_t> offsets_;
  slice_list data_;
  std::vector<std::size_t> ends_;  // where each slice ends in the concatenation
  std::size_t cell_ = 1;
};

}  // namespace lockstep::detail
