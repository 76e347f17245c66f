// A program's sends and receives over the network. A header goes ahead of each, so that no data is taken unless it
// fits.
#pragma once

#include <vector>

#include "lockstep/detail/group/transport.hpp"
#include "lockstep/detail/transport/network/network.hpp"

namespace lockstep::detail {

/// It uses two tags, and a batch for each transfer.
class network_messages {
 public:
  network_messages(const group& members, network& wire, message_tag first_tag) noexcept
      : group_(members), network_(wire), header_tag_(first_tag), data_tag_(first_tag + 1) {}

  /// The transfers must stay until `advance` has returned true.
  void start(span<const transfer> transfers) {
    transfers_ = transfers;
    states_.resize(transfers.size());
    for (std::size_t index = 0; index < transfers.size(); ++index) {
      const transfer& each = transfers[index];
      state& own = states_[index] = {each.made->signature, each.sends() ? stage::data : stage::header};
      if (each.sends()) {
        network_.post_send(index, &own.header, sizeof own.header, each.peer(), header_tag_);
        network_.post_send(index, each.data.data, each.data.bytes(), each.peer(), data_tag_);
      } else {
        network_.post_receive(index, &own.header, sizeof own.header, each.peer(), header_tag_);
      }
    }
  }

  /// Does what it can without waiting, and returns whether all are done.
  bool advance() {
    bool all_done = true;
    for (std::size_t index = 0; index < states_.size(); ++index) {
      const transfer& each = transfers_[index];
      state& own = states_[index];
      const bool is_next = each.follows == transfer::none || states_[each.follows].awaits != stage::header;
      if (own.awaits == stage::header && is_next && network_.test(index)) {
        require_match(group_, own.header, *each.made);
        network_.post_receive(index, each.data.data, each.data.bytes(), each.peer(), data_tag_);
        own.awaits = stage::data;
      }
      if (own.awaits == stage::data && network_.test(index)) own.awaits = stage::nothing;
      all_done = all_done && own.awaits == stage::nothing;
    }
    if (all_done) states_.clear();
    return all_done;
  }

 private:
  enum class stage : std::uint8_t { header, data, nothing };

  struct state {
    call_signature header;
    stage awaits;
  };

  const group& group_;
  network& network_;
  message_tag header_tag_;
  message_tag data_tag_;
  span<const transfer> transfers_;
  std::vector<state> states_;
};

}  // namespace lockstep::detail
