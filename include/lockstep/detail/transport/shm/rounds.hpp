// The step from which every shared-memory collective is built: each rank fills its buffers, posts a
// letter to every other, and waits for theirs. No rank is ever two rounds ahead, so what a rank posted stays
// readable until its readers start their next round.
#pragma once

#include <memory>

#include "lockstep/detail/transport/shm/segment.hpp"

namespace lockstep::detail::shm {

class rounds {
 public:
  rounds(const group& members, std::shared_ptr<segment> shared)
      : segment_(std::move(shared)),
        group_(members),
        monitor_(members.monitor()),
        waiter_(members),
        rank_(members.rank()),
        size_(members.size()),
        wake_on_failure_(monitor_.on_failure([this] { wake_all(); })) {}
  rounds(const rounds&) = delete;
  rounds& operator=(const rounds&) = delete;

  int rank() const noexcept { return rank_; }
  int size() const noexcept { return size_; }
  segment& shared() const noexcept { return *segment_; }
  word_waiter& wait() noexcept { return waiter_; }
  const group& members() const noexcept { return group_; }
  detail::monitor& monitor() const noexcept { return monitor_; }

  /// Where to write what the next round publishes to all.
  std::byte* outbox() const noexcept { return segment_->outbox(rank_, round_ + 1); }
  /// What `peer` published to all in the last round.
  const std::byte* inbox(int peer) const noexcept { return segment_->outbox(peer, round_); }
  const letter& mail(int peer) const noexcept { return peer == rank_ ? own_ : box_held_by(rank_, peer).mail; }

  /// Holds what `peer` sent this rank in the last round, and takes what the next round sends back.
  /// A pair swaps its mailboxes and slots in every round, so a rank writes to lines that it has just
  /// read and already owns. Between cores that share no cache, that is three times as fast as fixed directions.
  std::byte* slot(int peer) const noexcept { return slot_held_by(rank_, peer); }
  std::byte* slot_held_by(int rank, int peer) const noexcept {
    return (round_ & 1U) == 0 ? segment_->slot(rank, peer) : segment_->slot(peer, rank);
  }
  std::size_t slot_bytes() const noexcept { return segment_->slot_bytes(); }

  /// The first round of a call. Throws, on every rank, unless all made the same call.
  void open(const call& made, std::uint64_t note = 0, double scale = 1) {
    own_ = {made.signature, scale, note, made.balance};
    next(note);
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_ && mail(peer).signature != made.signature) raise_mismatch(made);
    }
  }

  /// A further round of the same call.
  void next(std::uint64_t note = 0) {
    own_.note = note;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      mailbox& box = box_held_by(rank_, peer);
      box.mail = own_;
      box.round.post(round_ + 1);
    }
    ++round_;
    const auto has_arrived = [round = round_](std::uint32_t seen) { return seen == round; };
    for (int peer = 0; peer < size_; ++peer) {
      if (peer != rank_) waiter_.until(box_held_by(rank_, peer).round, has_arrived);
    }
  }

 private:
  mailbox& box_held_by(int rank, int peer) const noexcept {
    return (round_ & 1U) == 0 ? segment_->box(rank, peer) : segment_->box(peer, rank);
  }

  void wake_all() const noexcept {
    segment_->block(rank_).doorbell.wake();
    for (int peer = 0; peer < size_; ++peer) {
      segment_->box(rank_, peer).round.wake();
      segment_->box(peer, rank_).round.wake();
    }
  }

  /// Blames the first rank that differs from the most common call. Every rank finds the same one.
  [[noreturn]] LOCKSTEP_DETAIL_COLD void raise_mismatch(const call& made) const {
    int usual = 0;
    int most = 0;
    for (int candidate = 0; candidate < size_; ++candidate) {
      int agreeing = 0;
      for (int peer = 0; peer < size_; ++peer) agreeing += mail(peer).signature == mail(candidate).signature ? 1 : 0;
      // A flat tensor may match all the others, which do not match each other.
      if (agreeing > most && agreeing < size_) std::tie(usual, most) = std::pair(candidate, agreeing);
    }
    int odd = 0;
    while (mail(odd).signature == mail(usual).signature) ++odd;
    const bool same_number = mail(odd).signature.sequence == mail(usual).signature.sequence;
    const auto text_of = [&](int peer) {
      const call_signature& theirs = mail(peer).signature;
      const std::string text = peer == rank_ ? describe(made) : describe(theirs, group_.log().unit_name(theirs));
      return same_number ? text : concat(text, " as collective ", mail(peer).signature.sequence);
    };
    monitor_.raise(
        error(error_kind::mismatch, group_.job_rank(odd),
              concat("called ", text_of(odd), ", but rank ", group_.job_rank(usual).value(), " called ", text_of(usual),
                     group_.suffix(), "; ", remedy_for(mail(odd).signature, mail(usual).signature))));
  }

  std::shared_ptr<segment> segment_;
  const group& group_;
  detail::monitor& monitor_;
  word_waiter waiter_;
  int rank_;
  int size_;
  std::uint32_t round_ = 0;
  letter own_{};
  subscription wake_on_failure_;
};

}  // namespace lockstep::detail::shm
