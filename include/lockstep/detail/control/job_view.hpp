// What the coordinator knows of a job's ranks and groups, from their heartbeats.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/history.hpp"

namespace lockstep::detail {

struct member_view {
  int rank = -1;  ///< In the job; -1 until it is known.
  bool closed = false;
  member_progress progress;
  std::map<std::uint64_t, std::uint64_t> started_messages;  ///< By `message_count_index`.
  double waiting_since = 0;

  bool waits() const noexcept { return !progress.waiting.empty(); }

  /// Whether this member has yet to start its side of a call that member `caller` is in.
  bool is_late_for(const logged_call& awaited, std::size_t caller) const noexcept {
    if (awaited.message_number == 0) return progress.started_collectives < awaited.made.signature.sequence;
    const auto answers =
        started_messages.find(message_count_index(caller, awaited.made.signature.kind != operation::send));
    return answers == started_messages.end() || answers->second < awaited.message_number;
  }
};

/// A collective that some members have reported and others have not yet.
struct unsettled_call {
  logged_call first;
  int first_rank = 0;
  std::size_t reports = 0;
  std::uint64_t balance = 0;
};

struct group_view {
  std::string label;
  std::vector<member_view> members;
  std::map<std::uint64_t, unsettled_call> unsettled;
};

struct rank_view {
  call_history history;
  double heard = 0;
  bool left = false;
  bool hung_up = false;
  bool lost = false;
  int rank_thread = 0;
  std::optional<thread_census> threads;
};

/// A member that waits in a call of its group.
struct waiter {
  const group_view* group;
  std::size_t index;

  const member_view& member() const noexcept { return group->members[index]; }
  int rank() const noexcept { return member().rank; }
  const std::vector<logged_call>& calls() const noexcept { return member().progress.waiting; }

  /// The call that member `other` holds up, or null.
  const logged_call* held_up_by(std::size_t other) const noexcept {
    for (const logged_call& awaited : calls()) {
      const bool concerned = awaited.message_number == 0 || static_cast<std::size_t>(awaited.made.root) == other;
      if (concerned && group->members[other].is_late_for(awaited, index)) return &awaited;
    }
    return nullptr;
  }

  bool is_in_collective() const noexcept { return calls()[0].message_number == 0; }
  std::uint64_t sequence() const noexcept { return calls()[0].made.signature.sequence; }

  /// The members that hold up its sends and receives, in the order of those.
  LOCKSTEP_DETAIL_COLD std::vector<std::size_t> late_peers() const {
    std::vector<std::size_t> late;
    for (const logged_call& awaited : calls()) {
      const auto peer = static_cast<std::size_t>(awaited.made.root);
      if (awaited.message_number != 0 && group->members[peer].is_late_for(awaited, index)) late.push_back(peer);
    }
    return late;
  }

  LOCKSTEP_DETAIL_COLD std::string describe(const logged_call& awaited) const {
    return detail::describe(awaited.made) + in_group(group->label);
  }
};

struct job_view {
  std::vector<rank_view> ranks;
  std::map<std::uint64_t, group_view> groups;

  rank_view& rank(int number) noexcept { return ranks[static_cast<std::size_t>(number)]; }
  const rank_view& rank(int number) const noexcept { return ranks[static_cast<std::size_t>(number)]; }

  /// How long a member is known to have waited. A silent rank's wait may have ended.
  double waited(const waiter& each) const noexcept { return rank(each.rank()).heard - each.member().waiting_since; }

  /// Of the ranks that have not left, group by group.
  LOCKSTEP_DETAIL_COLD std::vector<waiter> waiters() const {
    std::vector<waiter> all;
    for (const auto& entry : groups) {
      for (std::size_t index = 0; index < entry.second.members.size(); ++index) {
        const member_view& member = entry.second.members[index];
        if (member.waits() && !rank(member.rank).left) all.push_back({&entry.second, index});
      }
    }
    return all;
  }

  /// For each rank, its places in `waiters`.
  LOCKSTEP_DETAIL_COLD std::vector<std::vector<std::size_t>> by_rank(const std::vector<waiter>& waiters) const {
    std::vector<std::vector<std::size_t>> places(ranks.size());
    for (std::size_t at = 0; at < waiters.size(); ++at)
      places[static_cast<std::size_t>(waiters[at].rank())].push_back(at);
    return places;
  }
};

}  // namespace lockstep::detail
