// A rank's stream of bytes to and from each other rank: through shared memory on its host, and else the network.
#pragma once

#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "lockstep/detail/remote/network_link.hpp"
#include "lockstep/detail/remote/shm_link.hpp"

namespace lockstep::detail::rpc {

/// One thread at a time writes to each peer, and one reads. Nothing waits for a peer, and nothing moves once the job
/// has failed.
class links {
 public:
  /// On every member, and blocks. `between_hosts` is that of the group that `members` was split from.
  LOCKSTEP_DETAIL_COLD links(group& members, network* between_hosts) : group_(members), hosts_(find_hosts(members)) {
    if (hosts_.hosts() == 1) {
      local_ = std::make_unique<shm_link>(members);
      return;
    }
    require_network(between_hosts);
    local_ = std::make_unique<shm_link>(*members.split(hosts_.local()[0], 0, {}, purpose::remote_calls));
    network_ = std::make_unique<network_link>(between_hosts->split(members), hosts_, members.size());
  }

  doorbell& bell() const noexcept { return local_->own_bell(); }
  /// No doorbell tells of a packet on the network.
  bool needs_polling() const noexcept { return network_ != nullptr; }
  /// A packet may move only while its sender polls too. So the next one rings the bell.
  void ring_at_next_packet(bool does) noexcept { rings_at_packet_.store(does); }

  /// As much as there is room for. Returns whether that was anything.
  bool write(int peer, unsent_bytes& rest) {
    if (group_.monitor().failed()) return false;
    if (const int local = hosts_.local_rank(peer); local >= 0)
      return local_->write(static_cast<std::size_t>(local), rest);
    const bool has_moved = network_->write(peer, rest);
    if (has_moved && rings_at_packet_.exchange(false)) bell().rings.advance();
    return has_moved;
  }

  /// Calls `deliver(peer, bytes)` with what has come. Returns whether anything has moved.
  template <class Deliver>
  bool read(const Deliver& deliver) {
    if (group_.monitor().failed()) return false;
    const bool has_moved =
        local_->read([&](std::size_t peer, std::string_view bytes) { deliver(hosts_.local()[peer], bytes); });
    return (network_ && network_->read(deliver)) || has_moved;
  }

  /// Unless it `gives_up`, every member calls it, and it blocks.
  LOCKSTEP_DETAIL_COLD void close(bool gives_up) {
    if (!network_) return;
    if (gives_up) return network_->give_up();
    call made = group_.call_of({purpose::remote_calls, {}}, operation::connect, {nullptr, 0, dtype::u8});
    const group::logged_scope logged(group_, {&made, 1});
    network_->close(group_);
  }

 private:
  LOCKSTEP_DETAIL_COLD static host_map find_hosts(group& members) {
    if (members.membership().single_host())
      return {std::vector<std::uint64_t>(static_cast<std::size_t>(members.size())), members.rank()};
    const std::string all = members.decide(operation::exchange, {purpose::remote_calls, {}},
                                           wire_writer().put(members.membership().host()).bytes(),
                                           [](const std::vector<std::string>& parts) {
                                             std::vector<std::uint64_t> keys;
                                             keys.reserve(parts.size());
                                             for (const std::string& each : parts)
                                               keys.push_back(wire_reader(each).get<std::uint64_t>());
                                             return wire_writer().put_list(keys).bytes();
                                           });
    return {wire_reader(all).get_list<std::uint64_t>(), members.rank()};
  }

  LOCKSTEP_DETAIL_COLD void require_network(const network* between_hosts) const {
    if (between_hosts != nullptr && between_hosts->allows_threads()) return;
    group_.monitor().raise(
        error(error_kind::usage,
              between_hosts == nullptr
                  ? "a remote::service spans hosts, and NCCL carries no calls; pass it a communicator from "
                    "ucx::connect or mpi::connect, and then the GPUs' communicator"
                  : "a remote::service on several hosts has threads of its own; ask MPI_Init_thread for "
                    "MPI_THREAD_MULTIPLE, or use ucx::connect"));
  }

  group& group_;
  const host_map hosts_;
  std::unique_ptr<shm_link> local_;
  std::unique_ptr<network_link> network_;
  std::atomic<bool> rings_at_packet_{false};
};

}  // namespace lockstep::detail::rpc
