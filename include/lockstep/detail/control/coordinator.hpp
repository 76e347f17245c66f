// The hub of the control connections, on a thread of rank 0. It relays the exchanges of every group, and
// decides which cause of a failure came first. What it does for one message must not grow with the ranks.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/diagnosis.hpp"
#include "lockstep/detail/control/exchange.hpp"
#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/control/path_claims.hpp"
#include "lockstep/detail/control/ready_set.hpp"
#include "lockstep/detail/control/report_feed.hpp"

namespace lockstep::detail {

constexpr double heartbeat_seconds = 0.1;

/// Beyond 1,024 ranks heartbeats come less often, so that rank 0 gets no more of them, but still ten in a timeout.
constexpr double heartbeat_seconds_for(int ranks, double timeout) noexcept {
  return std::max(heartbeat_seconds, std::min(heartbeat_seconds * ranks / 1024, timeout / 10));
}

/// After so long without a heartbeat, the report calls a rank silent.
constexpr double quiet_seconds_for(int ranks, double timeout) noexcept {
  return std::max(2.0, 3 * heartbeat_seconds_for(ranks, timeout));
}

class coordinator {
 public:
  /// `links[r]` leads to rank r's monitor, rank 0's included. `feed` is null where no report is written.
  coordinator(std::vector<control_link> links, double timeout, notifier out,
              std::shared_ptr<report_feed> feed = nullptr)
      : members_(links.size()),
        ready_(links.size()),
        diagnosis_(static_cast<int>(links.size()), timeout),
        notifier_(out),
        feed_(std::move(feed)),
        beat_seconds_(heartbeat_seconds_for(static_cast<int>(links.size()), timeout)),
        quiet_seconds_(quiet_seconds_for(static_cast<int>(links.size()), timeout)),
        unanswered_(links.size()),
        connected_(links.size()) {
    for (std::size_t rank = 0; rank < links.size(); ++rank) {
      members_[rank].link = std::move(links[rank]);
      ready_.watch(members_[rank].link.interest(), rank);
      note_backlog(rank);
    }
  }

  /// Returns once every rank has left and hung up, or has been told why the job failed.
  LOCKSTEP_DETAIL_COLD void serve() noexcept {
    try {
      while (!cause_ && connected_ != 0) {
        const double looked_at = feed_ ? wall_seconds() : 0;
        // The clock takes a longer gap for a suspension.
        listen(std::min(next_beat_ - now_, 0.5));
        examine();
        if (feed_ && !cause_) feed_->vouch(looked_at);
      }
      if (cause_) announce_failure();
    } catch (const std::exception& failure) {
      notifier_.warn(concat("the coordinator on rank 0 stopped: ", failure.what()));
    }
    members_.clear();
  }

 private:
  /// So many ranks are asked for their records in a tenth of a second, however large the job is.
  static constexpr std::size_t records_at_once = 32;

  struct member {
    control_link link;
    bool answered = false;
    bool released = false;
    bool is_backlogged = false;  ///< As `ready_` has it.
  };

  void note_backlog(std::size_t rank) {
    member& m = members_[rank];
    if (std::exchange(m.is_backlogged, m.link.backlogged()) != m.link.backlogged())
      ready_.watch(m.link.interest(), rank);
  }

  void send(std::size_t rank, const control_frame& frame) {
    members_[rank].link.send(frame);
    note_backlog(rank);
  }

  void send_to_all(const control_frame& frame) {
    for (std::size_t rank = 0; rank < members_.size(); ++rank) send(rank, frame);
  }

  LOCKSTEP_DETAIL_COLD void listen(double seconds) {
    const std::vector<std::uint64_t>& ranks = ready_.wait(seconds);
    now_ = clock_.now();
    for (const std::uint64_t rank : ranks) drain(static_cast<int>(rank), members_[rank]);
  }

  /// Until `missing` is 0, or has not fallen for `seconds`.
  void listen_for(const std::size_t& missing, double seconds) {
    now_ = clock_.now();
    for (double end = now_ + seconds; missing != 0 && now_ < end;) {
      const std::size_t before = missing;
      listen(end - now_);
      if (missing != before) end = now_ + seconds;
    }
  }

  void note_answer(member& from) noexcept {
    if (!std::exchange(from.answered, true)) --unanswered_;
  }

  LOCKSTEP_DETAIL_COLD void drain(int rank, member& from) {
    if (!from.link.open()) return;
    from.link.flush();
    try {
      while (auto message = from.link.receive()) handle(rank, from, *message);
    } catch (const error& failure) {
      accuse(fault_of(failure, rank));
    }
    if (from.link.open()) return note_backlog(static_cast<std::size_t>(rank));
    --connected_;
    diagnosis_.mark_hung_up(rank);
    if (diagnosis_.has_left(rank)) return;
    diagnosis_.mark_lost(rank);
    // NCCL or MPI may notice a death first, and report it as their own failure.
    if (cause_ && cause_->kind == error_kind::system && !from.answered && cause_->rank != rank) cause_.reset();
    note_answer(from);
    accuse(fault{error_kind::rank_lost, rank, death_causes, true});
  }

  LOCKSTEP_DETAIL_COLD void handle(int rank, member& from, const control_message& message) {
    switch (message.kind) {
      case message_kind::last_status: note_answer(from); [[fallthrough]];
      case message_kind::status: accuse(diagnosis_.observe(rank, decode_status(message.body, files_), now_)); break;
      case message_kind::own_fault: accuse(decode_fault(message.body)); break;
      case message_kind::contribution: contribute(rank, message); break;
      case message_kind::claim:
        if (const std::string warning = claims_.add(message.body); !warning.empty()) notifier_.warn(warning);
        break;
      case message_kind::records:
        if (feed_ && !diagnosis_.has_left(rank)) feed_->put_records(static_cast<std::size_t>(rank), message.body);
        break;
      case message_kind::leaving: {
        const bool waits_for_all = wire_reader(message.body).get<bool>();
        wire_reader::require(!diagnosis_.has_left(rank));
        if (feed_) feed_->put_records(static_cast<std::size_t>(rank), message.body.substr(1));
        diagnosis_.mark_left(rank);
        note_answer(from);
        ++left_;
        if (!waits_for_all) hurried_.push_back(static_cast<std::size_t>(rank));
        break;
      }
      default: wire_reader::require(false);
    }
  }

  LOCKSTEP_DETAIL_COLD void contribute(int rank, const control_message& message) {
    wire_reader in(message.body);
    const group_identity group = decode_identity(in);
    wire_reader::require(static_cast<std::size_t>(group.size) <= members_.size());
    pending_exchange& exchange = exchanges_[group.id];
    accuse(exchange.add(rank, group, in));
    if (cause_ || !exchange.is_complete()) return;
    exchange.answer(group.id,
                    [&](int to, const control_frame& outcome) { send(static_cast<std::size_t>(to), outcome); });
    exchanges_.erase(group.id);
  }

  /// The first cause stands: later ones are usually its effects. But heartbeats show only that two calls differ, so
  /// their finding gives way to a transport's, which has seen every member's call and knows the odd one.
  void accuse(std::optional<fault> found) {
    if (!found) return;
    const bool names_odd_rank = cause_ && cause_->kind == error_kind::mismatch && cause_->rank < 0 &&
                                found->kind == error_kind::mismatch && found->rank >= 0;
    if (!cause_ || names_odd_rank) cause_ = std::move(found);
  }

  LOCKSTEP_DETAIL_COLD void examine() {
    const bool beats = now_ >= next_beat_;
    // The search covers all ranks, so in a large job those that leave together share one.
    if (left_ != examined_ && (beats || left_ == members_.size() || 16 * (left_ - examined_) >= members_.size())) {
      examined_ = left_;
      accuse(diagnosis_.find_early_exit());
      if (!cause_) release_those_who_left();
    }
    // Rank 0 stays until the others have hung up. Till then one may yet stall, or its link be down for a moment.
    if (!cause_ && left_ == members_.size() && connected_ <= 1) release(0);
    if (!beats) return;
    next_beat_ = now_ + beat_seconds_;
    accuse(diagnosis_.examine(now_));
    const control_frame plain(message_kind::heartbeat, wire_writer().put(false).bytes());
    const control_frame wanting_threads(message_kind::heartbeat, wire_writer().put(true).bytes());
    for (std::size_t rank = 0; rank < members_.size(); ++rank) {
      if (members_[rank].link.backlogged()) continue;
      send(rank, diagnosis_.needs_threads_of(static_cast<int>(rank)) ? wanting_threads : plain);
    }
    if (cause_) return;
    if (feed_) serve_report();
    if (const auto warning = diagnosis_.warning(now_))
      notifier_.warn(*warning + notifier_.outlook(diagnosis_.timeout_seconds()));
  }

  LOCKSTEP_DETAIL_COLD void serve_report() {
    if (feed_->take_request()) {
      feed_->put_standstill(diagnosis_.find_standstill(now_, quiet_seconds_));
      if (asked_ == members_.size()) asked_ = 0;
    }
    const auto share = static_cast<std::size_t>(records_at_once * beat_seconds_ / heartbeat_seconds);
    // The last rank first: like rank 1 it may have to stand in, and the request tells it which report is this job's.
    for (const std::size_t end = std::min(asked_ + share, members_.size()); asked_ < end; ++asked_)
      ask_for_records((asked_ == 0 ? members_.size() : asked_) - 1);
  }

  void ask_for_records(std::size_t rank) {
    if (members_[rank].link.backlogged() || diagnosis_.has_left(static_cast<int>(rank))) return;
    send(rank, {message_kind::records_request, wire_writer().put(feed_->run()).bytes()});
  }

  void release_those_who_left() {
    for (const std::size_t rank : std::exchange(hurried_, {})) release(rank);
    for (std::size_t rank = 1; left_ == members_.size() && rank < left_; ++rank) release(rank);
  }

  void release(std::size_t rank) {
    if (!std::exchange(members_[rank].released, true)) send(rank, {message_kind::released, {}});
  }

  LOCKSTEP_DETAIL_COLD void announce_failure() {
    if (feed_) feed_->put_standstill(diagnosis_.find_standstill(now_, quiet_seconds_));
    // A bad file or argument is explained by its message; a list of calls would only bury it.
    const error_kind kind = cause_->kind;
    if (kind != error_kind::data && kind != error_kind::usage && kind != error_kind::launch) {
      if (feed_ && members_.size() <= records_at_once) {
        for (std::size_t rank = 0; rank < members_.size(); ++rank) ask_for_records(rank);
      }
      send_to_all({message_kind::status_request, {}});
      listen_for(unanswered_, 0.25);
      for (std::size_t rank = 0; rank < members_.size(); ++rank) {
        if (!members_[rank].answered) diagnosis_.mark_lost(static_cast<int>(rank));
      }
      if (cause_->thrown_on < 0 || diagnosis_.anyone_waits_but(cause_->thrown_on)) {
        cause_->text += diagnosis_.history(cause_->rank);
      }
    }
    // Before any rank can exit, since another launcher may then end this process.
    notifier_.tell(*cause_, true);
    send_to_all({message_kind::job_failed, encode_fault(*cause_)});
    // Closing a socket with unread data resets it, and the other end could lose our last message.
    listen_for(connected_, 0.5);
  }

  std::vector<member> members_;
  ready_set ready_;
  file_names files_;
  path_claims claims_;
  diagnosis diagnosis_;
  notifier notifier_;
  std::shared_ptr<report_feed> feed_;
  awake_clock clock_;
  double beat_seconds_;
  double quiet_seconds_;
  double now_ = 0;
  double next_beat_ = 0;
  // Counts of ranks.
  std::size_t unanswered_;
  std::size_t connected_;
  std::size_t left_ = 0;
  std::size_t asked_ = 0;             // for their records, in this round
  std::size_t examined_ = 0;          // of those that have left
  std::vector<std::size_t> hurried_;  // they have left, and need not wait for the rest
  std::optional<fault> cause_;
  std::map<std::uint64_t, pending_exchange> exchanges_;
};

}  // namespace lockstep::detail
