// One piece's way between the hosts, within one lane: a reduce-scatter by halving, and an all-gather that retraces it.
//
// A member holds a block for each host, block i for the host i ahead. In each hop of the reduce-scatter it hands the
// upper half of its remaining blocks to the host for which they are the lower half. For any number H of hosts that
// takes ceil(log2 H) hops and sends H - 1 blocks, and each block is finished on one host only. The pattern is that of
// J. L. Träff, "Optimal, non-pipelined reduce-scatter and allreduce algorithms" (2024).
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/detail/base/buffer.hpp"
#include "lockstep/detail/device/host/device.hpp"
#include "lockstep/detail/transport/hierarchy/host_map.hpp"
#include "lockstep/detail/transport/hierarchy/precision.hpp"
#include "lockstep/detail/transport/network/network.hpp"

namespace lockstep::detail {

/// It never waits. It uses the tag and the batch of its `number`.
class lane_exchange {
 public:
  lane_exchange(const host_map& hosts, std::size_t lane, network& wire, int number)
      : hosts_(hosts), lane_(lane), network_(wire), number_(number), kept_{hosts.hosts()} {
    while (kept_.back() > 1) kept_.push_back((kept_.back() + 1) / 2);
  }

  /// `blocks` has the offsets of the blocks, and their end. Fill `partial()` next, or the first block of it if the
  /// exchange only gathers.
  void prepare(host_device& device, const std::vector<std::size_t>& blocks, const reduction_precision& precision) {
    blocks_ = blocks;
    precision_ = precision;
    const std::size_t count = blocks.back();
    partial_ = {partial_memory_.reserve(device, count * size_of(precision.partial)), count, precision.partial};
    narrow_ = partial_;
    if (precision.result != precision.partial)
      narrow_ = {narrow_memory_.reserve(device, count * size_of(precision.result)), count, precision.result};
    incoming_.reserve(device, blocks[hosts_.hosts() / 2] * size_of(precision.crossing));
  }

  const slice& partial() const noexcept { return partial_; }
  /// Once done, if it has reduced: the finished block of this host.
  slice reduced() const noexcept { return blocks_of(partial_, 0, 1); }
  /// Once done, if it has gathered: every block from `first` on.
  slice gathered(std::size_t first) const noexcept { return blocks_of(narrow_, first, hosts_.hosts()); }

  void start(bool reduces, bool gathers) {
    hop_ = reduces ? 0 : halvings();
    end_ = gathers ? 2 * halvings() : halvings();
    post();
  }

  /// Does what it can, and returns whether it is done.
  bool advance() {
    while (hop_ != end_ && network_.test(batch())) {
      if (hop_ < halvings()) take_partial();
      if (++hop_ != end_) post();
    }
    return hop_ == end_;
  }

 private:
  std::size_t halvings() const noexcept { return kept_.size() - 1; }
  transfer_batch batch() const noexcept { return static_cast<transfer_batch>(number_); }

  slice blocks_of(const slice& all, std::size_t first, std::size_t end) const noexcept {
    return all.part(blocks_[first], blocks_[end] - blocks_[first]);
  }

  void post() {
    const bool reduces = hop_ < halvings();
    const std::size_t level = reduces ? hop_ : 2 * halvings() - 1 - hop_;
    const std::size_t kept = kept_[level + 1];
    const int ahead = hosts_.ahead(kept)[lane_];
    const int behind = hosts_.behind(kept)[lane_];
    const auto upper = [&](const slice& all) { return blocks_of(all, kept, kept_[level]); };
    const auto lower = [&](const slice& all) { return blocks_of(all, 0, kept_[level] - kept); };
    if (!reduces) return trade(lower(narrow_), behind, upper(narrow_), ahead);
    const slice out = upper(precision_.crossing == partial_.type ? partial_ : narrow_);
    if (out.type != partial_.type) convert_elements({upper(partial_), out});
    trade(out, ahead, {incoming_.data(), lower(partial_).count, out.type}, behind);
  }

  void trade(const slice& out, int to, const slice& in, int from) {
    network_.post_receive(batch(), in.data, in.bytes(), from, number_);
    network_.post_send(batch(), out.data, out.bytes(), to, number_);
  }

  void take_partial() {
    const slice held = blocks_of(partial_, 0, kept_[hop_] - kept_[hop_ + 1]);
    precision_.add({incoming_.data(), held.count, precision_.crossing}, held);
    if (hop_ + 1 != halvings()) return;
    precision_.finish(reduced());
    if (narrow_.type != partial_.type) convert_elements({reduced(), blocks_of(narrow_, 0, 1)});
  }

  const host_map& hosts_;
  std::size_t lane_;
  network& network_;
  int number_;
  std::vector<std::size_t> kept_;  // how many blocks are left before each halving, and after the last
  growing_buffer<host_device> partial_memory_;
  growing_buffer<host_device> narrow_memory_;
  growing_buffer<host_device> incoming_;

  // The piece in hand.
  std::vector<std::size_t> blocks_;
  reduction_precision precision_;
  slice partial_;
  slice narrow_;  // the same blocks in the dtype of results, or `partial_` itself
  std::size_t hop_ = 0;
  std::size_t end_ = 0;
};

}  // namespace lockstep::detail
