// A member's ways to reach the others of a group that lies on one host.
#pragma once

#include <memory>

#include "lockstep/detail/transport/shm/messages.hpp"
#include "lockstep/detail/transport/shm/reduction.hpp"

namespace lockstep::detail::shm {

struct peers {
  /// On every member, and blocks.
  explicit peers(group& members) : peers(members, segment::open(members)) {}

  /// This member's share of the segment.
  std::size_t own_bytes() const noexcept {
    return rounds.shared().control_bytes() / static_cast<std::size_t>(rounds.size());
  }

  std::shared_ptr<shm::heap> heap;  ///< Null where the ranks are threads.
  shm::rounds rounds;
  shm::reduction reduction;
  shm::messages messages;

 private:
  peers(const group& members, const std::shared_ptr<segment>& shared)
      : heap(members.membership().ranks_are_threads() ? nullptr : std::make_shared<shm::heap>(shared, members)),
        rounds(members, shared),
        reduction(rounds, heap.get()),
        messages(rounds) {}
};

}  // namespace lockstep::detail::shm
