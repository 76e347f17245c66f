// The hub of the control connections, on a thread of rank 0. It relays exchanges, and gives the one verdict.
#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/detail/control/diagnosis.hpp"
#include "lockstep/detail/control/link.hpp"
#include "lockstep/detail/control/notifier.hpp"

namespace lockstep::detail {

constexpr double heartbeat_seconds = 0.1;

class coordinator {
 public:
  /// `links[r]` leads to rank r's monitor, rank 0's included.
  coordinator(std::vector<control_link> links, double timeout, voice out)
      : members_(links.size()), diagnosis_(static_cast<int>(links.size()), timeout), voice_(out) {
    for (std::size_t rank = 0; rank < links.size(); ++rank) members_[rank].link = std::move(links[rank]);
  }

  /// Returns once every rank has left or has been told why the job failed.
  void serve() noexcept {
    try {
      while (!cause_ && left_ < members_.size()) {
        listen(next_beat_ - now_);
        examine();
      }
      if (cause_) {
        give_verdict();
      } else {
        send_to_all(message_kind::released);
      }
      // Closing a socket with unread data resets it, and the other end could lose our last message.
      listen_until(0.5, [](const member& m) { return !m.link.open(); });
    } catch (const std::exception& failure) {
      voice_.warn(concat("the coordinator on rank 0 stopped: ", failure.what()));
    }
    for (member& m : members_) parting_words_.push_back(std::move(m.parting_words));
    members_.clear();
  }

  /// After `serve`: what each rank sent as it left.
  std::vector<std::string> take_parting_words() noexcept { return std::move(parting_words_); }

 private:
  struct member {
    control_link link;
    std::string contribution;
    std::string parting_words;
    bool contributed = false;
    bool answered = false;
  };

  void send_to_all(message_kind kind, std::string_view body = {}, int descriptor = -1) {
    for (member& m : members_) m.link.send(kind, body, descriptor);
  }

  void listen(double seconds) {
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

  void drain(int rank, member& from) {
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

  void handle(int rank, member& from, control_message& message) {
    switch (message.kind) {
      case message_kind::last_status: from.answered = true; [[fallthrough]];
      case message_kind::status: accuse(diagnosis_.observe(rank, decode_status(message.body, files_), now_)); break;
      case message_kind::complaint: accuse(decode_fault(message.body)); break;
      case message_kind::contribution: contribute(rank, from, message); break;
      case message_kind::leaving: {
        const bool waits_for_all = wire_reader(message.body).get<bool>();
        wire_reader::require(!diagnosis_.has_left(rank));
        from.parting_words = message.body.substr(1);
        diagnosis_.mark_left(rank);
        ++left_;
        from.answered = true;
        accuse(diagnosis_.examine(now_));
        if (!cause_ && !waits_for_all) from.link.send(message_kind::released);
        break;
      }
      default: wire_reader::require(false);
    }
  }

  void contribute(int rank, member& from, control_message& message) {
    wire_reader in(message.body);
    const auto kind = in.get<exchange_kind>();
    wire_reader::require(!from.contributed);
    if (contributions_++ == 0) exchange_ = kind;
    if (kind != exchange_) {
      accuse(fault{error_kind::mismatch, rank,
                   concat("is in ", name_of(kind), " while other ranks are at a different step, in ",
                          name_of(exchange_), ": every rank must connect and check in the same order")});
    }
    from.contribution = in.get_text();
    from.contributed = true;
    if (message.descriptor) descriptor_ = std::move(message.descriptor);
    diagnosis_.enter_exchange(rank, kind, now_);
    if (contributions_ == members_.size()) finish_exchange();
  }

  void finish_exchange() {
    accuse(diagnosis_.examine(now_));
    wire_writer outcome;
    for (member& m : members_) {
      if (exchange_ == exchange_kind::verify) {
        // The heartbeats have found any difference that they hold; this covers calls that fell out of a log.
        if (m.contribution != members_[0].contribution) {
          accuse(fault{error_kind::mismatch, -1,
                       concat("rank 0 and rank ", &m - members_.data(), " made different calls before check()")});
        }
      } else {
        outcome.put_text(m.contribution);
      }
      m.contributed = false;
    }
    if (outcome.bytes().size() > largest_control_message) {
      accuse(fault{error_kind::usage, -1, "the ranks' set-up messages come to more than 64 MiB"});
    }
    if (cause_) return;
    send_to_all(message_kind::outcome, outcome.bytes(), descriptor_.get());
    descriptor_.reset();
    contributions_ = 0;
    diagnosis_.end_exchange();
  }

  /// The first cause stands: later ones are usually its effects.
  void accuse(std::optional<fault> found) {
    if (!cause_) cause_ = std::move(found);
  }

  void examine() {
    if (now_ < next_beat_) return;
    next_beat_ = now_ + heartbeat_seconds;
    for (member& m : members_) {
      if (!m.link.backlogged()) m.link.send(message_kind::heartbeat);
    }
    accuse(diagnosis_.examine(now_));
    if (cause_) return;
    if (const auto warning = diagnosis_.warning(now_)) voice_.warn(*warning);
  }

  void give_verdict() {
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
    voice_.tell(cause_->as_error().what(), true);
    send_to_all(message_kind::verdict, encode_fault(*cause_));
  }

  std::vector<member> members_;
  std::vector<std::string> parting_words_;
  std::vector<pollfd> watched_;
  file_names files_;
  diagnosis diagnosis_;
  voice voice_;
  awake_clock clock_;
  double now_ = 0;
  double next_beat_ = 0;
  std::size_t left_ = 0;
  std::optional<fault> cause_;
  exchange_kind exchange_{};
  std::size_t contributions_ = 0;
  unique_fd descriptor_;
};

}  // namespace lockstep::detail
