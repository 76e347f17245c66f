// The step from which every shared-memory collective is built: each rank fills its outbox, posts its
// mailbox, and waits for the others'. Buffers alternate, and no rank is ever two rounds ahead, so what
// a rank posted stays readable until its readers start their next round.
#pragma once

#include <memory>

#include "lockstep/comm/shm/segment.hpp"

namespace lockstep::detail::shm {

class rounds {
 public:
  rounds(job& owner, std::shared_ptr<segment> shared)
      : segment_(std::move(shared)),
        monitor_(state_of(owner).monitor),
        waiter_(state_of(owner)),
        rank_(owner.rank().value()),
        size_(owner.size()),
        wake_on_failure_(monitor_.on_failure([this] { wake_all(); })) {}
  rounds(const rounds&) = delete;
  rounds& operator=(const rounds&) = delete;

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }
  segment& shared() const noexcept { return *segment_; }
  const waiter& wait() const noexcept { return waiter_; }
  detail::monitor& monitor() const noexcept { return monitor_; }

  /// Where to write what the next round publishes.
  std::byte* outbox() const noexcept { return segment_->staging(rank_, round_ + 1); }
  /// What `peer` published in the last round.
  const std::byte* inbox(int peer) const noexcept { return segment_->staging(peer, round_); }
  const mailbox& mail(int peer) const noexcept { return box(peer); }

  /// An outbox divided evenly among the ranks gives each this many bytes.
  std::size_t slot_bytes() const noexcept { return segment_->staging_bytes() / static_cast<std::size_t>(size_) / 128 * 128; }

  /// The first round of a call. Throws, on every rank, unless all made the same call.
  void open(const call& made, std::uint64_t note = 0, double scale = 1) {
    ++round_;
    mailbox& mine = box(rank_);
    mine.signature = made.signature;
    mine.scale = scale;
    mine.balance = made.balance;
    meet(mine, note);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && box(peer).signature != made.signature) raise_mismatch(made);
    }
  }

  /// A further round of the same call.
  void next(std::uint64_t note = 0) {
    ++round_;
    meet(box(rank_), note);
  }

 private:
  mailbox& box(int peer) const noexcept { return segment_->block(peer).mailboxes[round_ & 1U]; }

  void meet(mailbox& mine, std::uint64_t note) {
    mine.note = note;
    mine.round.post(round_);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) waiter_.until(box(peer).round, [round = round_](std::uint32_t seen) { return seen == round; });
    }
  }

  void wake_all() const noexcept {
    for (int peer = 0; peer < size_; ++peer) {
      for (mailbox& each : segment_->block(peer).mailboxes) each.round.wake();
    }
  }

  /// Blames the first rank that differs from the most common call. Every rank finds the same one.
  [[noreturn]] LOCKSTEP_DETAIL_COLD void raise_mismatch(const call& made) const {
    int usual = 0;
    int most = 0;
    for (int candidate = 0; candidate < size_; ++candidate) {
      int agreeing = 0;
      for (int peer = 0; peer < size_; ++peer) agreeing += box(peer).signature == box(candidate).signature ? 1 : 0;
      if (agreeing > most) std::tie(usual, most) = std::pair(candidate, agreeing);
    }
    int odd = 0;
    while (box(odd).signature == box(usual).signature) ++odd;
    const bool same_number = box(odd).signature.sequence == box(usual).signature.sequence;
    const auto text_of = [&](int peer) {
      const std::string text = peer == rank_ ? describe(made) : describe(box(peer).signature);
      return same_number ? text : concat(text, " as collective ", box(peer).signature.sequence);
    };
    monitor_.raise(error(error_kind::mismatch, global_rank(odd),
                         concat("called ", text_of(odd), ", but rank ", usual, " called ", text_of(usual),
                                "; every rank must make the same collectives in the same order")));
  }

  std::shared_ptr<segment> segment_;
  detail::monitor& monitor_;
  waiter waiter_;
  int rank_;
  int size_;
  std::uint32_t round_ = 0;
  subscription wake_on_failure_;
};

}  // namespace lockstep::detail::shm
