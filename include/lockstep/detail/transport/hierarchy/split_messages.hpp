// Sends and receives that are posted together: those within the host go through shared memory, while the rest cross
// the network.
#pragma once

#include <vector>

#include "lockstep/detail/transport/hierarchy/host_map.hpp"
#include "lockstep/detail/transport/network/messages.hpp"
#include "lockstep/detail/transport/network/polling.hpp"
#include "lockstep/detail/transport/shm/peers.hpp"

namespace lockstep::detail {

class split_messages {
 public:
  split_messages(const group& members, const host_map& hosts, shm::peers& local, network& wire, message_tag first_tag)
      : group_(members), hosts_(hosts), local_(local), network_(members, wire, first_tag) {}

  /// Returns once all are done.
  void run(span<const transfer> transfers) {
    sort(transfers);
    network_.start(remote_);
    const auto is_done = [this] { return network_.advance(); };
    const shm::word_waiter::polling meanwhile(local_.rounds.wait(), is_done);
    local_.messages.run(within_host_);
    poll_until(group_, is_done);
  }

 private:
  void sort(span<const transfer> transfers) {
    within_host_.clear();
    remote_.clear();
    places_.clear();
    local_calls_.resize(transfers.size());
    for (transfer each : transfers) {
      const int local_peer = hosts_.local_rank(each.peer());
      if (local_peer >= 0) {
        call& local = local_calls_[places_.size()] = *each.made;
        local.root = local_peer;
        each.made = &local;
      }
      if (each.follows != transfer::none) each.follows = places_[each.follows];
      std::vector<transfer>& list = local_peer >= 0 ? within_host_ : remote_;
      places_.push_back(list.size());
      list.push_back(each);
    }
  }

  const group& group_;
  const host_map& hosts_;
  shm::peers& local_;
  network_messages network_;
  std::vector<transfer> within_host_;
  std::vector<transfer> remote_;
  std::vector<call> local_calls_;    // with peers as indices on the host
  std::vector<std::size_t> places_;  // of each transfer, in its list
};

}  // namespace lockstep::detail
