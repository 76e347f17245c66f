// The hub of the control connections, on a thread of rank 0. It relays the exchanges of every group, and
// decides which cause of a failure came first.
#pragma once

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/diagnosis.hpp"
#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/control/path_claims.hpp"

namespace lockstep::detail {

constexpr double heartbeat_seconds = 0.1;

class coordinator {
 public:
  /// `links[r]` leads to rank r's monitor, rank 0's included.
  coordinator(std::vector<control_link> links, double timeout, notifier out)
      : members_(links.size()), diagnosis_(static_cast<int>(links.size()), timeout), notifier_(out) {
    for (std::size_t rank = 0; rank < links.size(); ++rank) members_[rank].link = std::move(links[rank]);
  }

  /// Returns once every rank has left or has been told why the job failed.
  LOCKSTEP_DETAIL_COLD void serve() noexcept {
    try {
      while (!cause_ && left_ < members_.size()) {
        listen(next_beat_ - now_);
        examine();
      }
      if (cause_) {
        announce_failure();
      } else {
        send_to_all(message_kind::released);
      }
      // Closing a socket with unread data resets it, and the other end could lose our last message.
      listen_until(0.5, [](const member& m) { return !m.link.open(); });
    } catch (const std::exception& failure) {
      notifier_.warn(concat("the coordinator on rank 0 stopped: ", failure.what()));
    }
    for (member& m : members_) exit_data_.push_back(std::move(m.exit_data));
    members_.clear();
  }

  /// After `serve`: what each rank sent as it left.
  std::vector<std::string> take_exit_data() noexcept { return std::move(exit_data_); }

 private:
  struct member {
    control_link link;
    std::string exit_data;
    bool answered = false;
  };

  /// A group's exchange, while some members have yet to contribute.
  struct pending_exchange {
    std::vector<std::string> parts;  // by index in the group
    std::vector<int> ranks;          // those that have contributed
    std::uint64_t running_hash = 0;
    unique_fd descriptor;
    int first_member = -1;
    std::size_t bytes = 0;
  };

  void send_to_all(message_kind kind, std::string_view body = {}) {
    for (member& m : members_) m.link.send(kind, body);
  }

  LOCKSTEP_DETAIL_COLD void listen(double seconds) {
    watched_.clear();
    for (const member& m : members_) watched_.push_back(m.link.interest());
    poll_for(watched_.data(), watched_.size(), seconds);
    now_ = clock_.now();
    for (std::size_t rank = 0; rank < members_.size(); ++rank) {
      if (watched_[rank].revents != 0) drain(static_cast<int>(rank), members_[rank]);
    }
  }

  void listen_until(double seconds, bool (*done)(const member&)) {
    for (const double end = now_ + seconds; now_ < end && !std::all_of(members_.begin(), members_.end(), done);) {
      listen(end - now_);
    }
  }

  LOCKSTEP_DETAIL_COLD void drain(int rank, member& from) {
    from.link.flush();
    try {
      while (auto message = from.link.receive()) handle(rank, from, *message);
    } catch (const error& failure) {
      accuse(fault_of(failure, rank));
    }
    if (from.link.open() || diagnosis_.has_left(rank)) return;
    diagnosis_.mark_lost(rank);
    // NCCL or MPI may notice a death first, and report it as their own failure.
    if (cause_ && cause_->kind == error_kind::system && !from.answered && cause_->rank != rank) cause_.reset();
    accuse(fault{error_kind::rank_lost, rank, death_causes, true});
  }

  LOCKSTEP_DETAIL_COLD void handle(int rank, member& from, control_message& message) {
    switch (message.kind) {
      case message_kind::last_status: from.answered = true; [[fallthrough]];
      case message_kind::status: accuse(diagnosis_.observe(rank, decode_status(message.body, files_), now_)); break;
      case message_kind::own_fault: accuse(decode_fault(message.body)); break;
      case message_kind::contribution: contribute(rank, message); break;
      case message_kind::claim:
        if (const std::string warning = claims_.add(message.body); !warning.empty()) notifier_.warn(warning);
        break;
      case message_kind::leaving: {
        const bool waits_for_all = wire_reader(message.body).get<bool>();
        wire_reader::require(!diagnosis_.has_left(rank));
        from.exit_data = message.body.substr(1);
        diagnosis_.mark_left(rank);
        ++left_;
        from.answered = true;
        accuse(diagnosis_.find_early_exit());
        if (!cause_ && !waits_for_all) from.link.send(message_kind::released);
        break;
      }
      default: wire_reader::require(false);
    }
  }

  LOCKSTEP_DETAIL_COLD void contribute(int rank, control_message& message) {
    wire_reader in(message.body);
    const group_identity group = decode_identity(in);
    wire_reader::require(static_cast<std::size_t>(group.size) <= members_.size());
    pending_exchange& exchange = exchanges_[group.id];
    const auto running_hash = in.get<std::uint64_t>();
    const auto shape = in.get<exchange_shape>();
    if (exchange.parts.empty()) {
      const auto size = static_cast<std::size_t>(group.size);
      exchange = {std::vector<std::string>(size), {}, running_hash, {}};
    }
    wire_reader::require(exchange.parts.size() == static_cast<std::size_t>(group.size));
    // The heartbeats have found any difference that they hold; this covers calls that fell out of a log.
    if (running_hash != exchange.running_hash) {
      accuse(fault{error_kind::mismatch, -1,
                   concat("rank ", exchange.ranks[0], " and rank ", rank, " made different calls before this one")});
    }
    const std::string_view part = in.get_text();
    // Before it is kept, or every rank could leave that much here.
    exchange.bytes += sizeof(std::uint64_t) + part.size();
    if (exchange.bytes > largest_control_message - sizeof group.id) {
      return accuse(fault{error_kind::usage, -1, "the ranks' set-up messages come to more than 64 MiB"});
    }
    exchange.parts[static_cast<std::size_t>(group.index)] = part;
    exchange.ranks.push_back(rank);
    if (group.index == 0) exchange.first_member = rank;
    if (message.descriptor) exchange.descriptor = std::move(message.descriptor);
    if (exchange.ranks.size() < exchange.parts.size()) return;
    answer(group.id, exchange, shape);
    exchanges_.erase(group.id);
  }

  LOCKSTEP_DETAIL_COLD void answer(std::uint64_t group, const pending_exchange& exchange, exchange_shape shape) {
    wire_writer outcome;
    const std::string no_parts = outcome.put(group).bytes();
    const std::size_t parts = shape == exchange_shape::broadcast ? 1 : exchange.parts.size();
    for (std::size_t index = 0; index < parts; ++index) outcome.put_text(exchange.parts[index]);
    if (cause_) return;
    for (const int rank : exchange.ranks) {
      const bool hears = shape != exchange_shape::gather || rank == exchange.first_member;
      members_[static_cast<std::size_t>(rank)].link.send(message_kind::outcome, hears ? outcome.bytes() : no_parts,
                                                         exchange.descriptor.get());
    }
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
    if (now_ < next_beat_) return;
    next_beat_ = now_ + heartbeat_seconds;
    accuse(diagnosis_.examine(now_));
    for (std::size_t rank = 0; rank < members_.size(); ++rank) {
      control_link& link = members_[rank].link;
      const bool wants_threads = diagnosis_.needs_threads_of(static_cast<int>(rank));
      if (!link.backlogged()) link.send(message_kind::heartbeat, wire_writer().put(wants_threads).bytes());
    }
    if (cause_) return;
    if (const auto warning = diagnosis_.warning(now_)) notifier_.warn(*warning);
  }

  LOCKSTEP_DETAIL_COLD void announce_failure() {
    // A bad file or argument is explained by its message; a list of calls would only bury it.
    const error_kind kind = cause_->kind;
    if (kind != error_kind::data && kind != error_kind::usage && kind != error_kind::launch) {
      send_to_all(message_kind::status_request);
      listen_until(0.25, [](const member& m) { return m.answered || !m.link.open(); });
      for (std::size_t rank = 0; rank < members_.size(); ++rank) {
        if (!members_[rank].answered) diagnosis_.mark_lost(static_cast<int>(rank));
      }
      if (cause_->thrown_on < 0 || diagnosis_.anyone_waits_but(cause_->thrown_on)) {
        cause_->text += diagnosis_.history(cause_->rank);
      }
    }
    // Before any rank can exit, since another launcher may then end this process.
    notifier_.tell(cause_->as_error().what(), true);
    send_to_all(message_kind::job_failed, encode_fault(*cause_));
  }

  std::vector<member> members_;
  std::vector<std::string> exit_data_;
  std::vector<pollfd> watched_;
  file_names files_;
  path_claims claims_;
  diagnosis diagnosis_;
  notifier notifier_;
  awake_clock clock_;
  double now_ = 0;
  double next_beat_ = 0;
  std::size_t left_ = 0;
  std::optional<fault> cause_;
  std::map<std::uint64_t, pending_exchange> exchanges_;
};

}  // namespace lockstep::detail
