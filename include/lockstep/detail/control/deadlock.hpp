// Follows waits from rank to rank and across groups, to find those that can never end.
//
// A call ends only once every member that it needs has started its side. A rank can never start a call if all of its
// own waits are stuck and none of its threads can go on; a GPU can never start one behind a call that is stuck.
// So every wait is first taken for stuck, and those that only need ranks which can move are struck out.
// The waits for one group's collectives share their list of late members, which keeps the search linear in the ranks.
#pragma once

#include <string>
#include <vector>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/base/sort.hpp"
#include "lockstep/detail/control/job_view.hpp"

namespace lockstep::detail {

class wait_graph {
 public:
  /// Waits that are younger than `least_seconds` count as about to end.
  LOCKSTEP_DETAIL_COLD wait_graph(const job_view& job, double least_seconds)
      : job_(job), waiters_(job.waiters()), waits_(waiters_.size()), waits_of_rank_(job.by_rank(waiters_)) {
    for (std::size_t at = 0; at < waiters_.size(); ++at) {
      waits_[at].stuck = job.waited(waiters_[at]) >= least_seconds;
    }
    for (std::size_t begin = 0, end = 0; begin < waiters_.size(); begin = end) {
      while (end < waiters_.size() && waiters_[end].group == waiters_[begin].group) ++end;
      form_queues(begin, end);
    }
    strike_out();
  }

  /// Whether the rank is stuck unless it has a thread that can go on.
  LOCKSTEP_DETAIL_COLD bool has_stuck_wait(int rank) const noexcept {
    for (const std::size_t at : waits_of(rank)) {
      if (waits_[at].stuck) return true;
    }
    return false;
  }

  /// Strikes out the waits for ranks that have such a thread, or that have not listed their threads.
  LOCKSTEP_DETAIL_COLD void allow_for_threads() {
    // Where ranks are threads, each lists the whole process.
    std::vector<int> stuck_threads;
    std::vector<int> rank_threads;
    for (std::size_t at = 0; at < waits_.size(); ++at) {
      if (waits_[at].stuck) stuck_threads.push_back(waiters_[at].member().progress.waiting_thread);
    }
    rank_threads.reserve(job_.ranks.size());
    for (const rank_view& each : job_.ranks) rank_threads.push_back(each.rank_thread);
    sort_for_set_up(stuck_threads);
    sort_for_set_up(rank_threads);
    can_move_.assign(job_.ranks.size(), 0);
    for (std::size_t rank = 0; rank < can_move_.size(); ++rank) {
      const auto number = static_cast<int>(rank);
      can_move_[rank] = !has_stuck_wait(number) || has_free_thread(number, stuck_threads, rank_threads) ? 1 : 0;
    }
    strike_out();
  }

  struct cycle {
    std::vector<int> ranks;  ///< Empty if no wait is stuck.
    std::uint64_t hash = 0;  ///< Of the calls.
    std::string text;
  };

  LOCKSTEP_DETAIL_COLD cycle find_cycle() const {
    std::size_t at = 0;
    while (at < waits_.size() && !waits_[at].stuck) ++at;
    if (at == waits_.size()) return {};
    // After as many hops as there are waits, this is inside a cycle. It is told from its lowest rank.
    for (std::size_t hop = 0; hop < waits_.size(); ++hop) at = waits_[at].behind;
    std::size_t first = at;
    for (std::size_t each = waits_[at].behind; each != at; each = waits_[each].behind) {
      if (waiters_[each].rank() < waiters_[first].rank()) first = each;
    }
    cycle found;
    bool has_message = false;
    bool has_gpu = false;
    bool has_stage = false;
    bool has_service = false;
    for (at = first; found.ranks.empty() || at != first; at = waits_[at].behind) {
      const waiter& each = waiters_[at];
      const logged_call& awaited = *each.held_up_by(waits_[at].late_member);
      found.ranks.push_back(each.rank());
      found.hash = fold(found.hash, awaited.serial);
      has_message = has_message || awaited.message_number != 0;
      has_stage = has_stage || awaited.made.signature.reason == purpose::pipeline;
      has_service = has_service || awaited.made.signature.reason == purpose::remote_shutdown;
      has_gpu = has_gpu || each.member().progress.gpu >= 0;
      if (found.ranks.size() > waits_shown) continue;
      found.text += concat("\n  rank ", each.rank(), " waits for rank ", waiters_[waits_[at].behind].rank(), " in ",
                           each.describe(awaited),
                           each.group->members[waits_[at].late_member].closed ? ", which that rank has destroyed" : "");
    }
    if (found.ranks.size() > waits_shown) found.text += concat("\n  and so on, round ", found.ranks.size(), " ranks");
    found.text.insert(0, concat("deadlock: ranks wait for each other; ",
                                has_service ? service_advice : advice(has_stage, has_message, has_gpu)));
    return found;
  }

 private:
  static constexpr std::size_t waits_shown = 16;
  static constexpr const char* service_advice =
      "a rank that is shutting its remote::service down only serves calls, so it must first make its collectives and "
      "steps, and a server must not be among a remote::optimizer's trainers";

  struct wait {
    bool stuck = false;
    std::size_t late_member = 0;  ///< While stuck: a member that can never come,
    std::size_t behind = 0;       ///< and the wait that it is stuck in.
  };

  /// Waits of one group, all on the host or all on GPUs, and the members that may hold them up. Both lists are in
  /// the order of their collectives. Those before `next_wait` are struck out, and those before `next_late` can move.
  /// A wait for sends and receives has a queue to itself.
  struct queue {
    std::vector<keyed_index> waits;
    std::vector<keyed_index> late;
    std::size_t next_wait = 0;
    std::size_t next_late = 0;
  };

  static const char* advice(bool has_stage, bool has_message, bool has_gpu) noexcept {
    if (has_stage)
      return "all stages of a pipeline must make the same calls between steps, and none with each other inside forward "
             "or backward";
    if (has_message)
      return "a send and its receive wait for each other, on one communicator: let one rank send while the other "
             "receives, or post both with send_receive";
    if (!has_gpu) return "every rank must make the calls of its groups in the same order, or each from its own thread";
    return "a GPU runs the calls of all groups in the order of their launch, which must be the same on every rank, "
           "also between threads";
  }

  static bool waits_on_gpu(const waiter& each) noexcept { return each.member().progress.waiting_thread == 0; }

  const std::vector<std::size_t>& waits_of(int rank) const noexcept {
    return waits_of_rank_[static_cast<std::size_t>(rank)];
  }

  /// For the waits of one group.
  LOCKSTEP_DETAIL_COLD void form_queues(std::size_t begin, std::size_t end) {
    const std::vector<member_view>& members = waiters_[begin].group->members;
    const auto add_if_waiting = [&](queue& to, std::uint64_t key, std::size_t index) {
      if (members[index].rank >= 0 && !waits_of(members[index].rank).empty()) to.late.push_back({key, index});
    };
    std::array<queue, 2> collectives;  // on the host, and on GPUs
    for (std::size_t at = begin; at < end; ++at) {
      const waiter& each = waiters_[at];
      if (!waits_[at].stuck) continue;
      queue& joined = each.is_in_collective() ? collectives[waits_on_gpu(each) ? 1 : 0] : queues_.emplace_back();
      joined.waits.push_back({each.is_in_collective() ? each.sequence() : 1, at});
      if (each.is_in_collective()) continue;
      for (const std::size_t peer : each.late_peers()) add_if_waiting(joined, 0, peer);
    }
    for (queue& each : collectives) {
      if (each.waits.empty()) continue;
      for (std::size_t index = 0; index < members.size(); ++index) {
        add_if_waiting(each, members[index].progress.started_collectives, index);
      }
      sort_for_set_up(each.waits);
      sort_for_set_up(each.late);
      queues_.push_back(std::move(each));
    }
  }

  /// The two lists are sorted, and of all ranks.
  LOCKSTEP_DETAIL_COLD bool has_free_thread(int rank, const std::vector<int>& stuck_threads,
                                            const std::vector<int>& rank_threads) const {
    const rank_view& own = job_.rank(rank);
    if (!own.threads) return true;
    const bool shares_process = own.rank_thread != 0;
    const auto is_free = [&](int thread) {
      if (shares_process) return !std::binary_search(stuck_threads.begin(), stuck_threads.end(), thread);
      for (const std::size_t at : waits_of(rank)) {
        if (waits_[at].stuck && waiters_[at].member().progress.waiting_thread == thread) return false;
      }
      return true;
    };
    const auto is_of_another = [&](int thread) {
      return thread != own.rank_thread && std::binary_search(rank_threads.begin(), rank_threads.end(), thread);
    };
    // Another rank's thread cannot make this one's call, but it may hold a lock that an idle thread of this one needs.
    bool others_count = !shares_process;
    for (const int thread : own.threads->idle)
      others_count = others_count || (is_free(thread) && !is_of_another(thread));
    for (const int thread : own.threads->active) {
      if (is_free(thread) && (others_count || !is_of_another(thread))) return true;
    }
    return false;
  }

  /// The stuck wait that keeps `late` from ever starting its side of `held_up`'s call.
  LOCKSTEP_DETAIL_COLD std::optional<std::size_t> obstacle(const waiter& held_up, const member_view& late) const {
    const std::vector<std::size_t>& own = waits_of(late.rank);
    bool all_stuck = true;
    for (const std::size_t at : own) {
      const bool blocks_gpu = waits_on_gpu(waiters_[at]) && waiters_[at].member().progress.gpu == late.progress.gpu;
      if (waits_[at].stuck && blocks_gpu && waits_on_gpu(held_up)) return at;
      all_stuck = all_stuck && waits_[at].stuck;
    }
    const bool can_move = !can_move_.empty() && can_move_[static_cast<std::size_t>(late.rank)] != 0;
    return all_stuck && !can_move ? std::optional(own.front()) : std::nullopt;
  }

  /// Passes over the late members that can move, and strikes out the waits that the next one has reached. Adds the
  /// ranks of those waits to `freed`. Gives the rank that holds up the rest, or -1 if none is left.
  LOCKSTEP_DETAIL_COLD int advance(queue& line, std::vector<int>& freed) {
    const waiter& any = waiters_[line.waits[0].index];
    const auto late_member = [&]() -> const member_view& {
      return any.group->members[line.late[line.next_late].index];
    };
    while (line.next_late < line.late.size() && !obstacle(any, late_member())) ++line.next_late;
    const bool has_obstacle = line.next_late < line.late.size();
    for (; line.next_wait < line.waits.size(); ++line.next_wait) {
      const keyed_index& next = line.waits[line.next_wait];
      if (has_obstacle && line.late[line.next_late].key < next.key) return late_member().rank;
      waits_[next.index].stuck = false;
      freed.push_back(waiters_[next.index].rank());
    }
    return -1;
  }

  LOCKSTEP_DETAIL_COLD void strike_out() {
    std::vector<std::vector<std::size_t>> held_up_by_rank(job_.ranks.size());  // places in `queues_`
    std::vector<int> freed;
    const auto look_at = [&](std::size_t place) {
      const int rank = advance(queues_[place], freed);
      if (rank >= 0) held_up_by_rank[static_cast<std::size_t>(rank)].push_back(place);
    };
    for (std::size_t place = 0; place < queues_.size(); ++place) look_at(place);
    while (!freed.empty()) {
      const auto rank = static_cast<std::size_t>(freed.back());
      freed.pop_back();
      for (const std::size_t place : std::exchange(held_up_by_rank[rank], {})) look_at(place);
    }
    for (const queue& line : queues_) {
      for (std::size_t next = line.next_wait; next < line.waits.size(); ++next) {
        const std::size_t at = line.waits[next].index;
        wait& stuck = waits_[at];
        stuck.late_member = line.late[line.next_late].index;
        stuck.behind = obstacle(waiters_[at], waiters_[at].group->members[stuck.late_member]).value_or(at);
      }
    }
  }

  const job_view& job_;
  std::vector<waiter> waiters_;
  std::vector<wait> waits_;  // one for each waiter
  std::vector<std::vector<std::size_t>> waits_of_rank_;
  std::vector<queue> queues_;
  std::vector<int> can_move_;  // by rank; empty until threads are allowed for
};

}  // namespace lockstep::detail
