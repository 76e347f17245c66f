// Reduces and gathers across hosts, a piece at a time: in the host's shared memory, then between the hosts in each
// lane, then in shared memory again. Several pieces are on the wire while a host works on others.
#pragma once

#include <optional>
#include <vector>

#include "lockstep/detail/transport/hierarchy/lane_exchange.hpp"
#include "lockstep/detail/transport/hierarchy/piece_cutter.hpp"
#include "lockstep/detail/transport/network/polling.hpp"
#include "lockstep/detail/transport/shm/all_to_all.hpp"
#include "lockstep/detail/transport/shm/peers.hpp"

namespace lockstep::detail {

/// It uses the first `depth` tags and batches. A host's members take its steps in the same order, so each waits only
/// for what the others have been given already.
class hierarchy_pipeline {
 public:
  static constexpr int depth = 12;

  hierarchy_pipeline(const group& members, const host_map& hosts, shm::peers& local, network& wire, host_device& device)
      : group_(members),
        hosts_(hosts),
        local_(local),
        device_(device),
        lane_(static_cast<std::size_t>(local.rounds.rank())),
        cutter_(hosts, members.size()) {
    for (int number = 0; number < depth && is_in_lane(); ++number) exchanges_.emplace_back(hosts, lane_, wire, number);
  }

  /// As `shm::reduction::run`, for a call on which the members have agreed. It writes only what must change.
  bool run(const call& made, const shm::reduction_request& request, std::optional<dtype> wire) {
    made_ = &made;
    request_ = &request;
    precision_ = {made.signature, group_.size(), wire};
    cutter_.reset(request.data, request.owners, size_of(precision_.partial));
    non_finite_ = false;
    const std::size_t pieces = cutter_.pieces();
    const shm::word_waiter::polling meanwhile(local_.rounds.wait(), [this] { return advance(); });
    for (started_ = finished_ = 0; finished_ < pieces;) {
      if (started_ < pieces && started_ - finished_ < depth) {
        start(started_);
        ++started_;
        advance();
      } else {
        await(finished_);
        request.gathers ? share_result(finished_) : deliver_result(finished_);
        ++finished_;
      }
    }
    if (request.check && request.gathers) {
      local_.rounds.next(non_finite_ ? 1 : 0);
      for (int peer = 0; peer < local_.rounds.size(); ++peer) non_finite_ |= local_.rounds.mail(peer).note != 0;
    }
    return non_finite_;
  }

 private:
  /// Moves the pieces on the wire along, and returns whether there are none.
  bool advance() {
    bool all_done = true;
    for (std::size_t piece = finished_; piece < started_ && is_in_lane(); ++piece)
      all_done &= exchange_of(piece).advance();
    return all_done;
  }

  bool is_in_lane() const noexcept { return lane_ < hosts_.lanes(); }
  lane_exchange& exchange_of(std::size_t piece) noexcept { return exchanges_[piece % depth]; }

  call local_call(dtype type) const noexcept {
    call local = *made_;
    local.signature.type = type;
    local.signature.op = precision_.op;
    return local;
  }

  void start(std::size_t piece) {
    if (is_in_lane()) {
      cutter_.list_blocks(piece, lane_, blocks_);
      exchange_of(piece).prepare(device_, blocks_, precision_);
    }
    request_->reduces ? reduce_locally(piece) : gather_locally(piece);
    if (is_in_lane()) exchange_of(piece).start(request_->reduces, request_->gathers);
  }

  void await(std::size_t piece) {
    if (is_in_lane()) poll_until(group_, [&] { return advance() || exchange_of(piece).advance(); });
  }

  void reduce_locally(std::size_t piece) {
    cutter_.lay_out_by_lane(piece, 0, layout_);
    if (precision_.partial != made_->signature.type) {
      const slice wide = scratch(layout_.offsets.back());
      device_.pack(layout_.slices, wide, nullptr, pack_mode::assign);
      layout_.slices.assign(1, wide);
    }
    void* const partial = is_in_lane() ? exchange_of(piece).partial().data : nullptr;
    local_.reduction.run(local_call(precision_.partial),
                         {layout_.slices, layout_.shares(), true, false, request_->scale * precision_.factor, partial});
  }

  void gather_locally(std::size_t piece) {
    cutter_.lay_out_by_owner(piece, layout_);
    share_layout();
    if (!is_in_lane()) return;
    own_.clear();
    const std::size_t count = cutter_.append_blocks(piece, lane_, 0, 1, own_);
    device_.pack(own_, exchange_of(piece).partial().part(0, count), nullptr, pack_mode::assign);
  }

  void share_layout() {
    if (local_.rounds.size() == 1 || layout_.slices.empty()) return;
    local_.reduction.run(local_call(made_->signature.type), {layout_.slices, layout_.shares(), false, true});
  }

  /// To every member of the host.
  void share_result(std::size_t piece) {
    const std::size_t first = request_->reduces ? 0 : 1;
    if (is_in_lane()) {
      own_.clear();
      cutter_.append_blocks(piece, lane_, first, hosts_.hosts(), own_);
      store(exchange_of(piece).gathered(first));
    }
    cutter_.lay_out_by_lane(piece, first, layout_);
    share_layout();
  }

  /// To its owners.
  void deliver_result(std::size_t piece) {
    const std::size_t count = cutter_.cell_count(piece, group_.rank());
    const slice cell =
        hosts_.local().size() == hosts_.lanes() ? exchange_of(piece).reduced() : deal_cells(piece, count);
    own_.clear();
    if (request_->own_result == nullptr) {
      cutter_.append_cell(piece, group_.rank(), own_);
    } else if (count != 0) {
      own_.push_back(slice{request_->own_result, 0, made_->signature.type}.part(cutter_.done_before(piece), count));
    }
    store(cell);
  }

  /// On a host with more members than lanes, a lane's block holds the cells of several.
  slice deal_cells(std::size_t piece, std::size_t own_count) {
    const slice nothing{nullptr, 0, precision_.partial};
    own_.assign(hosts_.local().size(), nothing);
    for (std::size_t peer = lane_, offset = 0; is_in_lane() && peer < own_.size(); peer += hosts_.lanes()) {
      own_[peer] = exchange_of(piece).reduced().part(offset, cutter_.cell_count(piece, hosts_.local()[peer]));
      offset += own_[peer].count;
    }
    const slice cell = scratch(own_count);
    shm::all_to_all(
        local_.rounds, local_call(precision_.partial), [&](int to) { return own_[static_cast<std::size_t>(to)]; },
        [&](int from) { return static_cast<std::size_t>(from) == lane_ % hosts_.lanes() ? cell : nothing; });
    return cell;
  }

  /// Into `own_`.
  void store(const slice& results) {
    std::uint32_t non_finite = 0;
    device_.unpack(results, own_, {nullptr, request_->check ? &non_finite : nullptr});
    non_finite_ |= non_finite != 0;
  }

  slice scratch(std::size_t count) {
    return {scratch_.reserve(device_, count * size_of(precision_.partial)), count, precision_.partial};
  }

  const group& group_;
  const host_map& hosts_;
  shm::peers& local_;
  host_device& device_;
  std::size_t lane_;  // this member's index on its host
  piece_cutter cutter_;
  std::vector<lane_exchange> exchanges_;
  growing_buffer<host_device> scratch_;
  piece_layout layout_;
  std::vector<std::size_t> blocks_;
  std::vector<slice> own_;

  // The call in hand.
  const call* made_ = nullptr;
  const shm::reduction_request* request_ = nullptr;
  reduction_precision precision_;
  std::size_t started_ = 0;
  std::size_t finished_ = 0;
  bool non_finite_ = false;
};

}  // namespace lockstep::detail
