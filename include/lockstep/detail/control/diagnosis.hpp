// Works out from the ranks' heartbeats whether the job is sound, and if not, who is at fault.
// It touches no socket and reads no clock.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "lockstep/detail/control/deadlock.hpp"
#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/standstill.hpp"

namespace lockstep::detail {

class diagnosis {
 public:
  diagnosis(int size, double timeout)
      : job_{std::vector<rank_view>(static_cast<std::size_t>(size)), {}}, timeout_(timeout) {}

  /// Compares the new calls with those that other ranks have reported.
  LOCKSTEP_DETAIL_COLD std::optional<fault> observe(int rank, rank_status status, double now) {
    rank_view& sender = job_.rank(rank);
    sender.heard = now;
    sender.rank_thread = status.rank_thread;
    sender.threads = std::move(status.threads);
    std::optional<fault> found;
    for (group_status& news : status.groups) {
      group_view& group = group_of(news);
      member_view& member = group.members[static_cast<std::size_t>(news.identity.index)];
      const std::vector<logged_call>& waiting = news.progress.waiting;
      if (waiting.empty() || !member.waits() || waiting[0].batch != member.progress.waiting[0].batch) {
        member.waiting_since = now;
      }
      member.rank = rank;
      member.closed = news.closed;
      member.progress = std::move(news.progress);
      for (const message_count& each : news.messages) {
        wire_reader::require(each.index < 2 * group.members.size());
        member.started_messages[each.index] = each.started;
      }
      sender.history.add(news.calls, group.label);
      for (const logged_call& each : news.calls) {
        if (!found && each.made.signature.sequence != 0) found = compare(group, rank, each);
      }
    }
    return found;
  }

  void mark_left(int rank) { job_.rank(rank).left = true; }
  void mark_hung_up(int rank) { job_.rank(rank).hung_up = true; }
  void mark_lost(int rank) { job_.rank(rank).lost = true; }
  bool has_left(int rank) const { return job_.rank(rank).left; }

  /// Faults that no single message shows: a rank that left too soon, a deadlock, or a wait past the deadline.
  LOCKSTEP_DETAIL_COLD std::optional<fault> examine(double now) {
    if (auto found = find_early_exit()) return found;
    forget_what_is_settled();
    if (auto found = find_deadlock(now)) return found;
    auto found = find_stall(now, timeout_);
    if (found) found->text += deadline_hint;
    return found;
  }

  /// A rank that has left, and that another still needs.
  LOCKSTEP_DETAIL_COLD std::optional<fault> find_early_exit() const {
    for (const auto& entry : job_.groups) {
      if (auto found = find_early_exit(entry.second)) return found;
    }
    for (const waiter& each : job_.waiters()) {
      for (const logged_call& awaited : each.calls()) {
        if (awaited.message_number == 0) continue;
        const member_view& peer = each.group->members[static_cast<std::size_t>(awaited.made.root)];
        if (peer.rank >= 0 && has_left(peer.rank) && peer.is_late_for(awaited, each.index)) {
          return early_exit(peer, each.rank(), each.describe(awaited));
        }
      }
    }
    return std::nullopt;
  }

  /// Whether the last `examine` found the rank in a deadlock, unless one of its threads can go on.
  bool needs_threads_of(int rank) const noexcept {
    return std::binary_search(suspects_.begin(), suspects_.end(), rank);
  }

  double timeout_seconds() const noexcept { return timeout_; }

  /// Names a slow rank, at doubling intervals while the stall lasts.
  LOCKSTEP_DETAIL_COLD std::optional<std::string> warning(double now) {
    const auto found = find_stall(now, patience_for(timeout_));
    if (!found) warnings_ = 0;
    if (!found || (warnings_ != 0 && now < next_warning_)) return std::nullopt;
    next_warning_ = now + patience_for(timeout_) * static_cast<double>(1U << std::min(warnings_++, 8U));
    return concat("warning: ", found->as_error().what());
  }

  /// A rank is silent after `quiet_seconds` without a heartbeat.
  LOCKSTEP_DETAIL_COLD standstill find_standstill(double now, double quiet_seconds) const {
    standstill found;
    for (int rank = 0; rank < size(); ++rank) {
      if (!job_.rank(rank).hung_up && now - job_.rank(rank).heard >= quiet_seconds) found.silent_ranks.push_back(rank);
    }
    std::map<std::uint64_t, std::size_t> place_of_call;
    for (const waiter& each : job_.waiters()) {
      if (job_.waited(each) < standstill::least_seconds) continue;
      // The members that are in one collective share an entry, so the search for the late ones is made once.
      const call& made = each.calls()[0].made;
      std::uint64_t key = fold(reinterpret_cast<std::uintptr_t>(each.group), made.signature.sequence);
      key =
          fold(fold(key, reinterpret_cast<std::uintptr_t>(made.site.file)), static_cast<std::uint64_t>(made.site.line));
      if (!each.is_in_collective()) key = fold(key, each.index);
      const auto [entry, is_new] = place_of_call.emplace(key, place_of_call.size());
      if (entry->second >= standstill::most_waits) continue;
      if (is_new) {
        found.waits.push_back(open_wait::in(made, each.group->label));
        found.waits.back().awaited = ranks_holding_up(each);
      }
      open_wait& shared = found.waits[entry->second];
      shared.ranks.push_back(each.rank());
      shared.seconds = std::max(shared.seconds, job_.waited(each));
    }
    found.unlisted_waits = place_of_call.size() - found.waits.size();
    return found;
  }

  LOCKSTEP_DETAIL_COLD bool anyone_waits_but(int rank) const {
    for (const waiter& each : job_.waiters()) {
      if (each.rank() != rank) return true;
    }
    return false;
  }

  /// Each rank's last calls, on lines that follow a cause. Ranks that did the same share an entry.
  LOCKSTEP_DETAIL_COLD std::string history(int guilty) const {
    std::vector<call_history> calls(job_.ranks.size());
    for (std::size_t rank = 0; rank < calls.size(); ++rank) calls[rank] = job_.ranks[rank].history;
    for (const waiter& each : job_.waiters()) {
      calls[static_cast<std::size_t>(each.rank())].mark_waiting(each.calls(), each.group->label);
    }
    std::vector<std::string> entries;
    std::array<std::vector<int>, entries_shown + 1> ranks_of_entry;
    bool any_calls = false;
    for (int rank = 0; rank < size(); ++rank) {
      const rank_view& own = job_.rank(rank);
      const call_history& last = calls[static_cast<std::size_t>(rank)];
      any_calls = any_calls || !last.empty();
      const std::string lines = concat(own.lost ? " (as last heard):" : own.left ? " (left):" : ":", last.text());
      const auto entry = static_cast<std::size_t>(std::find(entries.begin(), entries.end(), lines) - entries.begin());
      if (entry == entries.size()) {
        if (entry >= entries_shown && rank != guilty) continue;
        entries.push_back(lines);
      }
      ranks_of_entry[entry].push_back(rank);
    }
    if (!any_calls) return {};
    std::string text;
    std::size_t rest = calls.size();
    for (std::size_t entry = 0; entry < entries.size(); ++entry) {
      text += concat("\n  last calls of ", name_ranks(ranks_of_entry[entry]), entries[entry]);
      rest -= ranks_of_entry[entry].size();
    }
    return rest == 0 ? text : concat(text, "\n  and ", counted(rest, "other rank"));
  }

 private:
  static constexpr std::size_t entries_shown = 16;
  static constexpr std::size_t most_unsettled_calls = std::size_t{1} << 16U;
  /// Shorter waits are not searched for a deadlock.
  static constexpr double suspicious_wait_seconds = 0.15;
  /// Threads are listed one after another, so a deadlock counts only once several lists in a row agree.
  static constexpr double confirmation_seconds = 0.4;

  int size() const noexcept { return static_cast<int>(job_.ranks.size()); }

  LOCKSTEP_DETAIL_COLD group_view& group_of(const group_status& news) {
    const group_identity& identity = news.identity;
    wire_reader::require(identity.is_from_split() ? identity.size <= size() : identity.size == size());
    group_view& group = job_.groups[identity.id];
    if (group.members.empty()) {
      group.label = news.label;
      group.members = std::vector<member_view>(static_cast<std::size_t>(identity.size));
      for (int rank = 0; rank < size() && !identity.is_from_split(); ++rank) {
        group.members[static_cast<std::size_t>(rank)].rank = rank;
      }
    }
    wire_reader::require(group.members.size() == static_cast<std::size_t>(identity.size));
    return group;
  }

  LOCKSTEP_DETAIL_COLD static std::optional<fault> compare(group_view& group, int rank, const logged_call& mine) {
    const std::uint64_t number = mine.made.signature.sequence;
    unsettled_call& entry = group.unsettled.try_emplace(number, unsettled_call{mine, rank}).first->second;
    entry.balance += mine.made.balance;
    const bool differs =
        entry.first.running_hash != mine.running_hash || entry.first.made.signature != mine.made.signature;
    // A flat tensor matches any layout, so the call to keep is one that states its own.
    if (!differs && entry.first.made.signature.order() == any_order)
      std::tie(entry.first, entry.first_rank) = std::tie(mine, rank);
    if (!differs && (++entry.reports < group.members.size() || entry.balance == 0)) return std::nullopt;
    const std::string made = describe(mine.made) + in_group(group.label);
    fault found{error_kind::mismatch, -1, {}};
    if (!differs) {
      found.text = concat("the counts of collective ", mine.number, ", ", made,
                          ", disagree: each rank must expect what the others send to it");
    } else if (entry.first.made.signature == mine.made.signature) {
      found.text = concat("rank ", entry.first_rank, " and rank ", rank, " made different calls before collective ",
                          mine.number, ", ", made);
    } else {
      found.text = concat("rank ", entry.first_rank, " called ", describe(entry.first.made), ", but rank ", rank,
                          " called ", made, "; ", remedy_for(entry.first.made.signature, mine.made.signature));
    }
    return found;
  }

  LOCKSTEP_DETAIL_COLD void forget_what_is_settled() {
    for (auto entry = job_.groups.begin(); entry != job_.groups.end();) {
      group_view& group = entry->second;
      std::uint64_t slowest = UINT64_MAX;
      bool finished = true;
      for (const member_view& member : group.members) {
        slowest = std::min(slowest, member.progress.collectives);
        finished = finished && member.closed && member.progress.collectives == group.members[0].progress.collectives;
      }
      // The running hash covers whatever is dropped early.
      auto& calls = group.unsettled;
      while (!calls.empty() && (calls.begin()->first <= slowest || calls.size() > most_unsettled_calls)) {
        calls.erase(calls.begin());
      }
      entry = finished ? job_.groups.erase(entry) : std::next(entry);
    }
  }

  LOCKSTEP_DETAIL_COLD static fault early_exit(const member_view& gone, int waiting_rank, const std::string& call) {
    return {error_kind::rank_lost, gone.rank,
            concat("left the job early, after ", counted(gone.progress.numbered_collectives, "collective"),
                   ", but rank ", waiting_rank, " went on to ", call),
            true};
  }

  LOCKSTEP_DETAIL_COLD std::optional<fault> find_early_exit(const group_view& group) const {
    const member_view* gone = nullptr;
    for (const member_view& member : group.members) {
      if (member.rank < 0 || !has_left(member.rank)) continue;
      if (gone == nullptr || member.progress.collectives < gone->progress.collectives) gone = &member;
    }
    for (const member_view& member : group.members) {
      if (gone == nullptr || member.progress.collectives <= gone->progress.collectives) continue;
      const auto next = group.unsettled.upper_bound(gone->progress.collectives);
      const std::string call = next == group.unsettled.end() ? "another collective" : describe(next->second.first.made);
      return early_exit(*gone, member.rank, call + in_group(group.label));
    }
    return std::nullopt;
  }

  LOCKSTEP_DETAIL_COLD std::optional<fault> find_deadlock(double now) {
    wait_graph graph(job_, suspicious_wait_seconds);
    suspects_.clear();
    for (int rank = 0; rank < size(); ++rank) {
      if (graph.has_stuck_wait(rank)) suspects_.push_back(rank);
    }
    suspected_cycle_ = graph.find_cycle().text;
    if (!suspects_.empty()) graph.allow_for_threads();
    const wait_graph::cycle found = graph.find_cycle();
    if (std::exchange(cycle_hash_, found.hash) != found.hash) cycle_since_ = now;
    bool confirmed = !found.ranks.empty();
    for (const int rank : found.ranks)
      confirmed = confirmed && job_.rank(rank).heard - cycle_since_ >= confirmation_seconds;
    if (!confirmed) return std::nullopt;
    return fault{error_kind::mismatch, -1, found.text};
  }

  LOCKSTEP_DETAIL_COLD std::optional<fault> find_stall(double now, double limit) const {
    int quietest = 0;
    const auto silence = [&](int rank) { return job_.rank(rank).hung_up ? 0 : now - job_.rank(rank).heard; };
    for (int rank = 1; rank < size(); ++rank) {
      if (silence(rank) > silence(quietest)) quietest = rank;
    }
    const std::vector<waiter> waiters = job_.waiters();
    const waiter* longest = nullptr;
    for (const waiter& each : waiters) {
      if (each.calls()[0].made.signature.reason == purpose::remote_shutdown) continue;
      if (job_.waited(each) >= limit && (longest == nullptr || job_.waited(each) > job_.waited(*longest)))
        longest = &each;
    }
    if (silence(quietest) < limit && longest == nullptr) return std::nullopt;
    if (longest != nullptr && silence(quietest) < std::min(limit, std::max(limit / 2, 1.0)))
      return stall_of(*longest, waiters);
    return fault{error_kind::timeout, quietest,
                 concat("has not answered for ", seconds_text(silence(quietest)),
                        has_left(quietest) ? ", as it was leaving the job: " : ": ", silence_causes),
                 true};
  }

  /// In the group's order.
  LOCKSTEP_DETAIL_COLD static std::vector<int> ranks_holding_up(const waiter& held_up) {
    const std::vector<member_view>& members = held_up.group->members;
    std::vector<std::size_t> indices = held_up.late_peers();
    for (std::size_t index = 0; held_up.is_in_collective() && index < members.size(); ++index) {
      if (members[index].is_late_for(held_up.calls()[0], held_up.index)) indices.push_back(index);
    }
    sort_for_set_up(indices);
    std::vector<int> late;
    for (const std::size_t index : indices) {
      const int rank = members[index].rank;
      if (rank >= 0 && (late.empty() || late.back() != rank)) late.push_back(rank);
    }
    return late;
  }

  LOCKSTEP_DETAIL_COLD fault stall_of(const waiter& held_up, const std::vector<waiter>& waiters) const {
    const std::string wait = concat("rank ", held_up.rank(), " has waited ", seconds_text(job_.waited(held_up)), " in ",
                                    held_up.describe(held_up.calls()[0]));
    const std::vector<int> late = ranks_holding_up(held_up);
    if (late.empty()) {
      const bool connects = held_up.calls()[0].made.signature.kind == operation::connect;
      return {error_kind::timeout, -1,
              concat(wait, ", which every rank has entered: a device or the network is stuck",
                     connects ? ", or a firewall blocks the ports of UCX, MPI or NCCL" : "")};
    }
    const std::string text =
        concat("is running but has not arrived; ", wait, late.size() > 1 ? " for " + name_ranks(late) : "");
    // A rank that itself waits is a victim, so the search goes on to those that hold it up, in any group.
    std::vector<int> seen(job_.ranks.size());
    std::vector<int> suspects = late;
    const std::vector<std::vector<std::size_t>> waits_of_rank = job_.by_rank(waiters);
    // Those that are late for a group's collective are late for its later ones too, so most waits add nobody.
    std::map<std::uint64_t, std::uint64_t> furthest_followed;
    for (std::size_t next = 0; next < suspects.size(); ++next) {
      const int rank = suspects[next];
      if (std::exchange(seen[static_cast<std::size_t>(rank)], 1) != 0) continue;
      const std::vector<std::size_t>& waits = waits_of_rank[static_cast<std::size_t>(rank)];
      for (const std::size_t at : waits) {
        const waiter& each = waiters[at];
        if (each.is_in_collective()) {
          std::uint64_t& furthest = furthest_followed[reinterpret_cast<std::uintptr_t>(each.group)];
          if (each.sequence() <= furthest) continue;
          furthest = each.sequence();
        }
        for (const int further : ranks_holding_up(each)) suspects.push_back(further);
      }
      if (!waits.empty()) continue;
      return {error_kind::timeout, rank, next < late.size() ? text : concat(text, ", and so indirectly for this rank")};
    }
    if (suspected_cycle_.empty()) return {error_kind::timeout, late[0], text};
    return {error_kind::timeout, -1,
            concat("probable ", suspected_cycle_, "\n  another thread could still end it, but has not in ",
                   seconds_text(job_.waited(held_up)))};
  }

  job_view job_;
  double timeout_;
  std::vector<int> suspects_;
  std::string suspected_cycle_;
  std::uint64_t cycle_hash_ = 0;
  double cycle_since_ = 0;
  unsigned warnings_ = 0;
  double next_warning_ = 0;
};

}  // namespace lockstep::detail
