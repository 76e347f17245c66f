// The sends and receives of one call: checked as they are added, then turned into transfers.
#pragma once

#include <cstddef>
#include <utility>
#include <vector>

#include "lockstep/detail/group/argument_checks.hpp"
#include "lockstep/detail/group/host_staging.hpp"
#include "lockstep/detail/group/transport.hpp"

namespace lockstep::detail {

/// It borrows the views until the next `start`, and keeps its memory from call to call. All sends are added first.
class message_batch {
 public:
  message_batch(const group& members, const argument_checks& arguments) noexcept
      : group_(members), arguments_(arguments) {}

  /// `name` is the call's, for errors.
  message_batch& start(const char* name) noexcept {
    name_ = name;
    operands_.clear();
    peers_.clear();
    to_self_.clear();
    from_self_.clear();
    return *this;
  }

  void add_send(const tensor_view& out, global_rank to) { add({&out, true, false}, to, to_self_); }

  void add_receive(const tensor_view& in, global_rank from) {
    for (const operand& earlier : operands_) arguments_.require_apart(name_, *earlier.view, in);
    add({&in, false, true}, from, from_self_);
  }

  /// Once all are added.
  span<operand> checked_operands() {
    if (to_self_.size() != from_self_.size()) {
      group_.refuse(name_,
                    " names this rank itself, which would wait for ever; name another, or both send and receive ",
                    "in one send_receive");
    }
    for (std::size_t pair = 0; pair < to_self_.size(); ++pair) {
      const tensor_view& out = *operands_[to_self_[pair]].view;
      const tensor_view& in = *operands_[from_self_[pair]].view;
      if (out.size() == in.size() && out.type() == in.type() && orders_agree(order_of(out), order_of(in))) continue;
      group_.refuse(name_, " sends ", describe(out), " to this rank itself, and receives ", describe(in),
                    "; both sides must give the same size and dtype, and one layout");
    }
    return operands_;
  }

  /// Inside a task: delivers what this rank sends to itself.
  template <class Device>
  void copy_own(Device& device) const {
    for (std::size_t pair = 0; pair < to_self_.size(); ++pair) {
      const slice& out = operands_[to_self_[pair]].on_device;
      device.copy(operands_[from_self_[pair]].on_device.data, out.data, out.bytes());
    }
  }

  /// Inside a task: makes the calls and the transfers for all other peers. Returns the bytes to send.
  std::size_t prepare(const call_context& context) {
    calls_.clear();
    calls_.reserve(operands_.size());  // The transfers point at them.
    transfers_.clear();
    last_with_peer_.assign(2 * static_cast<std::size_t>(group_.size()), transfer::none);
    std::size_t bytes = 0;
    for (std::size_t index = 0; index < operands_.size(); ++index) {
      if (peers_[index] == group_.rank()) continue;
      const operand& each = operands_[index];
      const operation kind = each.is_read ? operation::send : operation::receive;
      calls_.push_back(group_.call_of(context.with_order(order_of(*each.view)), kind, each.on_device, reduce_op::sum,
                                      peers_[index]));
      std::size_t& last = last_with_peer_[2 * static_cast<std::size_t>(peers_[index]) + (each.is_read ? 1 : 0)];
      transfers_.push_back({&calls_.back(), each.on_device, std::exchange(last, transfers_.size())});
      if (each.is_read) bytes += each.on_device.bytes();
    }
    return bytes;
  }

  span<call> calls() noexcept { return calls_; }
  span<const transfer> transfers() const noexcept { return transfers_; }

 private:
  void add(const operand& added, global_rank peer, std::vector<std::size_t>& with_self) {
    arguments_.require_member(name_, peer);
    arguments_.require_usable(name_, *added.view, added.is_written);
    if (peer == group_.rank()) with_self.push_back(operands_.size());
    operands_.push_back(added);
    peers_.push_back(peer.value());
  }

  const group& group_;
  const argument_checks& arguments_;
  const char* name_ = "";
  std::vector<operand> operands_;
  std::vector<int> peers_;
  std::vector<std::size_t> to_self_;  // places in operands_
  std::vector<std::size_t> from_self_;
  std::vector<call> calls_;
  std::vector<transfer> transfers_;
  std::vector<std::size_t> last_with_peer_;
};

}  // namespace lockstep::detail
