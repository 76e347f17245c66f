// Under --min-ranks: where each of a host's ranks stands between one job and the next, and which of them are lost.
#pragma once

#include <algorithm>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/launch/job_roll.hpp"
#include "lockstep/detail/launch/outcome.hpp"

namespace lockstep::detail {

/// What the launcher does to its processes. Each takes a slot.
struct process_controls {
  std::function<void(std::size_t)> kill;
  /// Starts another process in the place of one that has ended. Gives which restart that is, or 0 if none is left.
  std::function<int(std::size_t)> replace;
  std::function<void(std::size_t, int rank, int local_rank)> renumber;
};

/// It writes what it learns into this host's status, which it borrows.
class rank_slots {
 public:
  rank_slots(host_status& status, std::size_t host, process_controls controls, double timeout)
      : status_(status),
        controls_(std::move(controls)),
        timeout_(timeout),
        first_rank_(status.roll.first_rank_of(host)),
        slots_(status.roll.hosts[host].slots.size()) {
    for (std::size_t at = 0; at < slots_.size(); ++at) slots_[at].rank = first_rank_ + static_cast<int>(at);
  }

  /// The end for a process that is about to start.
  unique_fd open_socket(std::size_t at) {
    fd_pair ends = make_socket_pair(SOCK_SEQPACKET);
    slots_[at].socket = std::move(ends.first);
    return std::move(ends.second);
  }

  void add_interest(std::vector<pollfd>& watched) const {
    for (const slot& each : slots_) watched.push_back({each.socket.get(), POLLIN, 0});
  }

  /// The first cause that no recovery can mend, or nothing.
  const std::string& fatal_cause() const noexcept { return fatal_cause_; }

  /// How the ranks ended that have been lost since the last roll.
  LOCKSTEP_DETAIL_COLD std::vector<process_end> lost_ends() const {
    std::vector<process_end> ends;
    for (const slot& each : slots_) {
      if (each.stage == stages::lost && !each.was_put_out) ends.push_back(each.end);
    }
    return ends;
  }

  /// A rank that has ended by its own will, and so will join no further job. Nothing if there is none.
  std::string absence() const {
    for (const slot& each : slots_) {
      if (each.stage == stages::left) return each.end.text() + " before it joined the job, and others wait for it";
    }
    return {};
  }

  LOCKSTEP_DETAIL_COLD void hear() {
    for (slot& each : slots_) {
      pollfd news{each.socket.get(), POLLIN, 0};
      poll_for(&news, 1, 0);
      if (news.revents == 0) continue;
      while (const auto message = survival_message::receive(news.fd, MSG_DONTWAIT)) handle(each, *message);
      if ((news.revents & POLLHUP) != 0) each.socket.reset();
    }
  }

  /// Whether this is a loss. If not, the rank has exited outside a job, and its status counts as in any launch.
  LOCKSTEP_DETAIL_COLD bool note_end(std::size_t at, const process_end& end) {
    hear();
    slot& each = slots_[at];
    each.socket.reset();
    each.is_running = false;
    if (each.stage == stages::out) return true;
    each.end = end;
    // A script passes a signal on as a status. A crash in what follows `run` is the program's failure.
    const int signal = end.is_stop() ? 0 : end.status() - 128;
    const bool was_killed = each.call == 0 ? signal > 0 : signal == SIGKILL || signal == SIGTERM;
    if (each.stage == stages::outside && !each.is_newcomer && !was_killed) {
      each.stage = stages::left;
      return false;
    }
    if (each.stage != stages::doomed) note_loss(each, end.text());
    each.stage = stages::lost;
    return true;
  }

  /// A killed process cannot wake, and so cannot write late.
  LOCKSTEP_DETAIL_COLD void put_out(std::size_t at, std::string_view why, double now) {
    slot& each = slots_[at];
    if (!each.is_running || each.stage == stages::doomed || each.stage == stages::out) return;
    controls_.kill(at);
    note_loss(each, concat("rank ", each.rank, " was put out, since it ", why));
    each.stage = stages::doomed;
    each.was_put_out = true;
    each.since = now;
  }

  /// One that has come back by itself stays.
  LOCKSTEP_DETAIL_COLD void put_out_accused(const host_status& accuser, double now) {
    for (std::size_t at = 0; at < slots_.size(); ++at) {
      const slot& each = slots_[at];
      if (each.stage != stages::in_job || each.job != accuser.roll.id) continue;
      if (std::find(accuser.accused.begin(), accuser.accused.end(), each.rank) == accuser.accused.end()) continue;
      const std::string prefix = concat("rank ", each.rank, ": ");
      const bool is_about_it = accuser.cause.rfind(prefix, 0) == 0;
      put_out(at, is_about_it ? first_line_of(accuser.cause).substr(prefix.size()) : "held the job up", now);
    }
  }

  /// Ends the wait of ranks that are still meeting the others. Those that have met learn it from their connections.
  void abandon_job() {
    for (slot& each : slots_) {
      if (each.stage == stages::in_job && !std::exchange(each.is_abandoned, true))
        survival_message{survival_message::kind::abandoned, {}}.send(each.socket.get());
    }
  }

  /// Answers the ranks for which no job will come.
  LOCKSTEP_DETAIL_COLD void release(bool gives_up) {
    for (slot& each : slots_) {
      const bool is_finished = each.call <= status_.finished_call;
      if (each.stage != stages::waiting || (!is_finished && !gives_up)) continue;
      using kind = survival_message::kind;
      survival_message{is_finished ? kind::finished : kind::given_up, {}}.send(each.socket.get());
      each.stage = stages::outside;
    }
  }

  /// While a job has been wanted since `wanted_since`: replaces the lost, and puts out those that are late for it.
  LOCKSTEP_DETAIL_COLD void gather(double wanted_since, double now) {
    for (std::size_t at = 0; at < slots_.size(); ++at) {
      slot& each = slots_[at];
      if (each.stage == stages::doomed && now - each.since >= dying_seconds) each.stage = stages::lost;
      if (each.stage == stages::lost && !each.is_running) replace(at, now);
      if (!each.knows_of_failure) each.unaware_at = now;
      if (now < deadline_of(each, wanted_since)) continue;
      const std::string deadline = concat(" within ", seconds_text(timeout_), deadline_hint);
      if (each.stage == stages::in_job) put_out(at, "did not return from the failed job's body" + deadline, now);
      if (each.stage == stages::outside) put_out(at, "did not reach lockstep::run" + deadline, now);
    }
  }

  /// Those that `gather` will put out if they stay away, each once. Nothing if there are none.
  LOCKSTEP_DETAIL_COLD std::string name_latecomers(double wanted_since, double now) {
    std::vector<int> late;
    for (slot& each : slots_) {
      const bool is_awaited = each.stage == stages::in_job || each.stage == stages::outside;
      const bool is_late = is_awaited && now - std::max(wanted_since, each.since) >= patience_for(timeout_);
      if (is_late && !std::exchange(each.was_named, true)) late.push_back(each.rank);
    }
    if (late.empty()) return {};
    return concat(
        "the others have waited ", seconds_text(patience_for(timeout_)), " for ", name_ranks(late),
        " to reach lockstep::run, or to return from a failed job's body; --min-ranks puts a stalled rank out after ",
        seconds_text(timeout_));
  }

  /// Brings the rest of the status up to date.
  LOCKSTEP_DETAIL_COLD void describe() {
    status_.waiting.clear();
    status_.losses.clear();
    status_.wanted_call = status_.lost_ranks = 0;
    status_.facts.is_settled = status_.facts.is_done = true;
    bool are_all_lost = true;
    for (std::size_t at = 0; at < slots_.size(); ++at) {
      const slot& each = slots_[at];
      append_clause(status_.losses, each.loss);
      const bool is_lost = each.stage == stages::lost || each.stage == stages::out;
      are_all_lost = are_all_lost && (is_lost || each.is_newcomer);
      if (each.stage == stages::lost) ++status_.lost_ranks;
      if (each.is_running) status_.facts.is_done = false;
      if (each.stage != stages::waiting && !is_lost) status_.facts.is_settled = false;
      if (each.stage != stages::waiting) continue;
      status_.waiting.push_back(static_cast<int>(at));
      status_.wanted_call = std::max(status_.wanted_call, each.call);
    }
    // Then nobody is left here to ask.
    if (are_all_lost && !status_.losses.empty())
      status_.wanted_call = std::max({status_.wanted_call, status_.roll.call, 1});
  }

  /// Starts the job of the status's roll. `place` has all but the numbers that the roll gives.
  LOCKSTEP_DETAIL_COLD void start_job(std::size_t host, job_place place) {
    const std::vector<int>& members = status_.roll.hosts[host].slots;
    const job_place::numbers given = place.facts;
    for (const int at : members) {
      if (slots_.at(static_cast<std::size_t>(at)).stage != stages::waiting) status_.facts.is_broken = true;
    }
    for (std::size_t at = 0; at < slots_.size(); ++at) {
      slot& each = slots_[at];
      const auto member = std::find(members.begin(), members.end(), static_cast<int>(at));
      if (member == members.end() && std::exchange(each.stage, stages::out) != stages::out && each.is_running)
        controls_.kill(at);
      if (each.stage == stages::out || each.stage == stages::waiting) each.loss.clear();
      if (each.stage != stages::waiting || status_.facts.is_broken) continue;
      place.facts = status_.roll.place_of(host, static_cast<int>(member - members.begin()));
      place.facts.master_port = given.master_port;
      place.facts.recoveries = given.recoveries;
      controls_.renumber(at, place.facts.rank, place.facts.local_rank);
      survival_message{survival_message::kind::placed, place.encode()}.send(each.socket.get());
      each = {std::move(each.socket), stages::in_job, place.facts.rank, each.call, place.facts.job};
    }
  }

 private:
  /// A process that is stuck in a driver may outlast SIGKILL. It runs no more of the program.
  static constexpr double dying_seconds = 10;

  enum class stages : std::uint8_t {
    outside,  ///< Before a call of `run`, or after one.
    waiting,
    in_job,
    doomed,  ///< Killed, and not yet gone.
    lost,
    out,   ///< Lost, and the job has gone on without it.
    left,  ///< It has exited outside a job.
  };

  struct slot {
    unique_fd socket;
    stages stage = stages::outside;
    int rank = 0;  ///< In the last job that it was placed in.
    int call = 0;
    std::uint64_t job = 0;
    bool is_running = true;
    bool is_newcomer = false;  ///< It replaces a lost process, and has been in no job.
    bool is_abandoned = false;
    bool was_named = false;
    bool was_put_out = false;
    bool knows_of_failure = false;
    double unaware_at = 0;  ///< When it was last seen not to know.
    double since = 0;       ///< When it was started as a newcomer, or killed.
    process_end end = {};
    std::string loss = {};  // NOLINT(readability-redundant-member-init): so that it may be left out of a list
  };

  /// While rank 0 is silent, a sound rank learns of the failure only at its own deadline. Its time counts from then.
  double deadline_of(const slot& late, double wanted_since) const noexcept {
    if (late.stage != stages::in_job) return std::max(wanted_since, late.since) + timeout_;
    return (late.knows_of_failure ? std::max(wanted_since, late.unaware_at) : wanted_since + deadline_margin) +
           timeout_;
  }

  LOCKSTEP_DETAIL_COLD void handle(slot& from, const survival_message& message) {
    if (message.what == survival_message::kind::finished) {
      status_.finished_call = std::max(status_.finished_call, from.call);
      if (from.stage == stages::in_job) from.stage = stages::outside;
    }
    // What a killed rank had time to say is no news of the others.
    if (from.stage != stages::outside && from.stage != stages::in_job) return;
    const bool is_of_roll = from.job == status_.roll.id;
    if (message.what == survival_message::kind::waiting) {
      from.call = wire_reader(message.body).get<int>();
      from.stage = stages::waiting;
      status_.facts.has_opted_in = true;
    } else if (message.what == survival_message::kind::stored) {
      note_stored(status_.stored, wire_reader(message.body).get<std::uint64_t>());
    } else if (message.what == survival_message::kind::failed) {
      const fault cause = decode_fault(message.body);
      from.knows_of_failure = true;
      if (is_beyond_recovery(cause) && fatal_cause_.empty()) fatal_cause_ = cause.as_error().what();
      if (is_of_roll) note_cause(cause);
    }
  }

  void note_cause(const fault& cause) {
    std::vector<int>& accused = status_.accused;
    // A deadline that the program has let out of its body, such as a remote call's, would pass again.
    const bool accuses = cause.kind == error_kind::timeout && cause.rank >= 0 && cause.thrown_on < 0;
    if (status_.cause.empty() || (accuses && accused.empty())) status_.cause = cause.as_error().what();
    if (accuses && std::find(accused.begin(), accused.end(), cause.rank) == accused.end())
      accused.push_back(cause.rank);
  }

  void note_loss(slot& each, const std::string& text) {
    const int first = first_rank_ + static_cast<int>(&each - slots_.data());
    append_clause(each.loss, first == each.rank ? text : concat(text, "; it began as rank ", first));
    status_.facts.is_broken = true;
  }

  LOCKSTEP_DETAIL_COLD void replace(std::size_t at, double now) {
    slot& each = slots_[at];
    try {
      const int restart = controls_.replace(at);
      if (restart == 0) return;
      append_clause(each.loss, concat("a new process takes its place (restart ", restart, ")"));
    } catch (const error& failure) {
      return append_clause(each.loss, failure.what());
    }
    each.stage = stages::outside;
    each.is_running = each.is_newcomer = true;
    each.was_put_out = false;
    each.since = now;
  }

  host_status& status_;
  process_controls controls_;
  double timeout_;
  int first_rank_;
  std::vector<slot> slots_;
  std::string fatal_cause_;
};

}  // namespace lockstep::detail
