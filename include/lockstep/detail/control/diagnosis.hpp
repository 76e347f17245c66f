// Works out from the ranks' heartbeats whether the job is sound, and if not, who is at fault.
// It touches no socket and reads no clock.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/fault.hpp"
#include "lockstep/detail/control/status.hpp"

namespace lockstep::detail {

/// What a control exchange is for. All ranks must agree on it.
enum class exchange_kind : std::uint8_t { all_gather, broadcast, descriptor, verify };

constexpr const char* name_of(exchange_kind kind) noexcept {
  return kind == exchange_kind::verify ? "check()" : "the set-up of a communicator";
}

inline std::string differing_calls(int rank, const std::string& made, int other, const std::string& others) {
  return concat("rank ", rank, " called ", made, ", but rank ", other, " called ", others,
                "; every rank must make the same collectives in the same order");
}

class diagnosis {
 public:
  diagnosis(int size, double timeout) : ranks_(static_cast<std::size_t>(size)), timeout_(timeout) {}

  /// Compares the new calls with those that other ranks have reported.
  std::optional<fault> observe(int rank, const rank_status& status, double now) {
    record& r = at(rank);
    r.heard = now;
    if (!status.waiting || !r.waiting || status.waiting->serial != r.waiting->serial) r.since = now;
    r.waiting = status.waiting;
    r.collectives = std::max(r.collectives, status.collectives);
    std::optional<fault> found;
    for (const logged_call& c : status.calls) {
      if (r.last.size() == calls_shown) r.last.erase(r.last.begin());
      r.last.push_back(c);
      r.collectives = std::max(r.collectives, c.made.signature.sequence);
      if (!found && c.made.signature.sequence != 0) found = compare(rank, c);
    }
    return found;
  }

  void enter_exchange(int rank, exchange_kind kind, double now) {
    at(rank).exchange = kind;
    at(rank).exchange_since = now;
  }
  void end_exchange() {
    for (record& r : ranks_) r.exchange.reset();
  }

  void mark_left(int rank) { at(rank).left = true; }
  void mark_lost(int rank) { at(rank).lost = true; }
  bool has_left(int rank) const { return at(rank).left; }

  /// Faults that no single message shows: a rank that left too soon, or one that passed the deadline.
  std::optional<fault> examine(double now) {
    forget_settled_calls();
    if (auto found = find_deserter()) return found;
    if (auto found = find_skipped_check()) return found;
    auto found = find_stall(now, timeout_);
    if (found) found->text += deadline_hint;
    return found;
  }

  /// Names a slow rank, at doubling intervals while the stall lasts.
  std::optional<std::string> warning(double now) {
    const auto found = find_stall(now, patience_for(timeout_));
    if (!found) warnings_ = 0;
    if (!found || (warnings_ != 0 && now < next_warning_)) return std::nullopt;
    next_warning_ = now + patience_for(timeout_) * static_cast<double>(1U << std::min(warnings_++, 8U));
    return concat("warning: ", found->as_error().what(), "; the job fails after ", seconds_text(timeout_));
  }

  bool anyone_waits_but(int rank) const {
    for (int other = 0; other < size(); ++other) {
      if (other != rank && at(other).waiting) return true;
    }
    return false;
  }

  /// Each rank's last calls, on lines that follow a cause. Ranks that did the same share an entry.
  std::string history(int guilty) const {
    std::vector<std::pair<std::string, std::vector<int>>> groups;
    bool any_calls = false;
    for (int rank = 0; rank < size(); ++rank) {
      any_calls = any_calls || !at(rank).last.empty();
      const std::string lines = history_of(at(rank));
      auto group = std::find_if(groups.begin(), groups.end(), [&](const auto& g) { return g.first == lines; });
      if (group == groups.end()) {
        if (groups.size() >= groups_shown && rank != guilty) continue;
        group = groups.insert(group, {lines, {}});
      }
      group->second.push_back(rank);
    }
    if (!any_calls) return {};
    std::string text;
    std::size_t shown = 0;
    for (const auto& [lines, members] : groups) {
      text += concat("\n  last calls of ", name_ranks(members), lines);
      shown += members.size();
    }
    return shown == ranks_.size() ? text : concat(text, "\n  and ", counted(ranks_.size() - shown, "other rank"));
  }

 private:
  static constexpr std::size_t groups_shown = 16;
  static constexpr std::size_t most_unsettled_calls = std::size_t{1} << 16U;
  /// What a rank sent just before it left may still be on its way.
  static constexpr double delivery_seconds = 1.5;

  struct record {
    std::uint64_t collectives = 0;
    std::vector<logged_call> last;
    std::optional<logged_call> waiting;
    std::optional<exchange_kind> exchange;
    double heard = 0;
    double since = 0;
    double exchange_since = 0;
    bool left = false;
    bool lost = false;
  };

  /// A collective that some ranks have reported and others have not yet.
  struct unsettled_call {
    logged_call first;
    int first_rank = 0;
    int reports = 0;
    std::uint64_t balance = 0;
  };

  int size() const noexcept { return static_cast<int>(ranks_.size()); }
  record& at(int rank) { return ranks_[static_cast<std::size_t>(rank)]; }
  const record& at(int rank) const { return ranks_[static_cast<std::size_t>(rank)]; }

  std::optional<fault> compare(int rank, const logged_call& mine) {
    const std::uint64_t number = mine.made.signature.sequence;
    auto& entry = unsettled_.try_emplace(number, unsettled_call{mine, rank}).first->second;
    entry.balance += mine.made.balance;
    if (entry.first.running_hash != mine.running_hash) {
      if (entry.first.made.signature == mine.made.signature) {
        return fault{error_kind::mismatch, -1,
                     concat("rank ", entry.first_rank, " and rank ", rank, " made different calls before collective ",
                            number, ", ", describe(mine.made))};
      }
      return fault{error_kind::mismatch, -1,
                   differing_calls(entry.first_rank, describe(entry.first.made), rank, describe(mine.made))};
    }
    if (++entry.reports < size() || entry.balance == 0) return std::nullopt;
    return fault{error_kind::mismatch, -1,
                 concat("the counts of collective ", number, ", ", describe(mine.made),
                        ", disagree: each rank must expect what the others send to it")};
  }

  void forget_settled_calls() {
    std::uint64_t slowest = ranks_.front().collectives;
    for (const record& r : ranks_) slowest = std::min(slowest, r.collectives);
    unsettled_.erase(unsettled_.begin(), unsettled_.upper_bound(slowest));
    // The running hash covers whatever is dropped here.
    while (unsettled_.size() > most_unsettled_calls) unsettled_.erase(unsettled_.begin());
  }

  std::string call_after(std::uint64_t collectives) const {
    const auto next = unsettled_.upper_bound(collectives);
    return next == unsettled_.end() ? "another collective" : describe(next->second.first.made);
  }

  /// The other end of the send or receive that holds a rank up, or -1.
  int awaited_peer(const record& r) const {
    if (!r.waiting || is_collective(r.waiting->made.signature.kind)) return -1;
    const int peer = r.waiting->made.signature.root;
    return peer < size() ? peer : -1;
  }

  std::optional<fault> find_deserter() const {
    int first = -1;
    for (int rank = 0; rank < size(); ++rank) {
      if (at(rank).left && (first < 0 || at(rank).collectives < at(first).collectives)) first = rank;
    }
    const auto blame = [&](int deserter, int waiter, const std::string& wait) {
      return fault{error_kind::rank_lost, deserter,
                   concat("left the job early, after ", counted(at(deserter).collectives, "collective"), ", but rank ",
                          waiter, " went on to ", wait),
                   true};
    };
    for (int rank = 0; first >= 0 && rank < size(); ++rank) {
      const record& r = at(rank);
      if (r.collectives > at(first).collectives) return blame(first, rank, call_after(at(first).collectives));
      if (r.exchange) return blame(first, rank, name_of(*r.exchange));
      const int peer = awaited_peer(r);
      if (!r.left && peer >= 0 && at(peer).left && r.heard - std::max(r.since, at(peer).heard) > delivery_seconds) {
        return blame(peer, rank, describe(r.waiting->made));
      }
    }
    return std::nullopt;
  }

  std::optional<fault> find_skipped_check() const {
    const auto checker =
        std::find_if(ranks_.begin(), ranks_.end(), [](const record& r) { return r.exchange == exchange_kind::verify; });
    for (int rank = 0; checker != ranks_.end() && rank < size(); ++rank) {
      if (at(rank).collectives == checker->collectives) continue;
      const bool ahead = at(rank).collectives > checker->collectives;
      if (!ahead && at(rank).exchange != exchange_kind::verify) continue;
      const auto other = static_cast<int>(checker - ranks_.begin());
      const std::uint64_t common = std::min(at(rank).collectives, checker->collectives);
      return fault{error_kind::mismatch, -1,
                   differing_calls(ahead ? other : rank, "check()", ahead ? rank : other, call_after(common))};
    }
    return std::nullopt;
  }

  /// How long a rank is known to have waited. A silent rank's wait may have ended.
  static double waited(const record& r) {
    if (r.left) return 0;
    return r.exchange ? r.heard - r.exchange_since : r.heard - r.since;
  }

  bool holds_up(int rank, const record& waiter) const {
    const record& r = at(rank);
    if (waiter.exchange) return !r.exchange;
    if (awaited_peer(waiter) >= 0) return rank == awaited_peer(waiter);
    const std::uint64_t number = waiter.waiting->made.signature.sequence;
    return r.collectives < number || (r.waiting && r.waiting->made.signature.sequence < number);
  }

  std::optional<fault> find_stall(double now, double limit) const {
    int quietest = 0;
    int waiter = 0;
    const auto silence = [&](int rank) { return at(rank).left ? 0 : now - at(rank).heard; };
    for (int rank = 1; rank < size(); ++rank) {
      if (silence(rank) > silence(quietest)) quietest = rank;
      if (waited(at(rank)) > waited(at(waiter))) waiter = rank;
    }
    const record& w = at(waiter);
    if (silence(quietest) < limit && waited(w) < limit) return std::nullopt;
    if (silence(quietest) >= std::min(limit, std::max(limit / 2, 1.0))) {
      return fault{error_kind::timeout, quietest,
                   concat("has not answered for ", seconds_text(silence(quietest)), ": ", silence_causes), true};
    }
    const std::string wait = concat("rank ", waiter, " has waited ", seconds_text(waited(w)), " in ",
                                    w.exchange ? name_of(*w.exchange) : describe(w.waiting->made));
    std::vector<int> late;
    for (int rank = 0; rank < size(); ++rank) {
      if (holds_up(rank, w)) late.push_back(rank);
    }
    if (late.empty()) {
      return fault{error_kind::timeout, -1,
                   concat(wait, ", which every rank has entered: a device or the network is stuck")};
    }
    // A rank that itself waits for another is a victim, so name one that does not, if there is one.
    const auto busy = std::find_if(late.begin(), late.end(), [&](int rank) { return !at(rank).waiting; });
    return fault{error_kind::timeout, busy == late.end() ? late.front() : *busy,
                 concat("is running but has not arrived; ", wait, late.size() > 1 ? " for " + name_ranks(late) : "")};
  }

  static std::string history_of(const record& r) {
    return concat(r.lost ? " (as last heard):" : r.left ? " (left):" : ":", list_calls(r.last, r.waiting));
  }

  std::vector<record> ranks_;
  std::map<std::uint64_t, unsettled_call> unsettled_;
  double timeout_;
  unsigned warnings_ = 0;
  double next_warning_ = 0;
};

}  // namespace lockstep::detail
