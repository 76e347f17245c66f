// Sends and receives over shared memory. A rank has one buffer of two pieces for all that it sends. While it has
// several messages to send, it gives the buffer only to one whose receive is posted, so that none holds up another.
#pragma once

#include <algorithm>
#include <vector>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/group/transport.hpp"
#include "lockstep/detail/transport/shm/rounds.hpp"

namespace lockstep::detail::shm {

class messages {
 public:
  explicit messages(rounds& peers)
      : peers_(peers),
        shared_(peers.shared()),
        me_(peers.rank()),
        sends_begun_(static_cast<std::size_t>(peers.size())) {}

  /// Returns once all are done.
  void run(span<const transfer> transfers) {
    transfers_ = transfers;
    states_.assign(transfers.size(), {});
    sends_left_ = 0;
    sending_ = transfer::none;
    for (const transfer& each : transfers) {
      if (each.sends()) {
        ++sends_left_;
      } else {
        shared_.box(each.peer(), me_).receives_posted.fetch_add(1);
        ring(each.peer());
      }
    }
    signal_word& doorbell = shared_.block(me_).doorbell;
    for (std::size_t left = transfers.size();;) {
      const std::uint32_t seen = doorbell.value.load();
      const std::size_t left_before = left;
      for (std::size_t index = 0; index < transfers.size(); ++index) {
        const transfer& each = transfers[index];
        if (states_[index].done || (each.follows != transfer::none && !states_[each.follows].done)) continue;
        states_[index].done = each.sends() ? advance_send(index) : advance_receive(index);
        if (states_[index].done) --left;
      }
      if (left == 0) return;
      // A send that has ended frees the buffer for one that was passed over.
      if (left == left_before) peers_.wait().until(doorbell, [seen](std::uint32_t now) { return now != seen; });
    }
  }

 private:
  struct state {
    bool begun = false;
    bool done = false;
    std::uint32_t pieces = 0;  // written or taken so far
  };

  /// An empty message is one empty piece, so that both sides still meet.
  static std::uint32_t pieces_in(const slice& data) noexcept {
    return static_cast<std::uint32_t>(
        std::max<std::size_t>(1, divide_rounding_up(data.bytes(), segment::message_piece_bytes)));
  }

  static slice piece_of(const slice& data, std::uint32_t piece) noexcept {
    const std::size_t length = segment::message_piece_bytes / size_of(data.type);
    return data.part(piece * length, std::min(length, data.count - piece * length));
  }

  void ring(int peer) const noexcept { shared_.block(peer).doorbell.advance(); }

  /// Does what it can without waiting, and returns whether the send is done.
  bool advance_send(std::size_t index) {
    const transfer& out = transfers_[index];
    outgoing_message& message = shared_.block(me_).message;
    if (sending_ != index) {
      std::uint32_t& begun = sends_begun_[static_cast<std::size_t>(out.peer())];
      const auto awaited = static_cast<std::int32_t>(shared_.box(me_, out.peer()).receives_posted.load() - begun);
      if (sending_ != transfer::none || (awaited <= 0 && sends_left_ > 1)) return false;
      ++begun;
      sending_ = index;
      message.signature = out.made->signature;
      message.taken.store(0, std::memory_order_relaxed);
    }
    const std::uint32_t pieces = pieces_in(out.data);
    for (std::uint32_t& piece = states_[index].pieces; piece < pieces && piece < message.taken.load() + 2; ++piece) {
      const slice part = piece_of(out.data, piece);
      copy_bytes(shared_.message_piece(me_, piece), part.data, part.bytes());
      message.written.store(piece + 1);
      if (piece == 0) message.receiver.store(static_cast<std::uint32_t>(out.peer()) + 1);
      ring(out.peer());
    }
    if (message.taken.load() != pieces) return false;
    sending_ = transfer::none;
    --sends_left_;
    return true;
  }

  bool advance_receive(std::size_t index) {
    const transfer& in = transfers_[index];
    state& own = states_[index];
    outgoing_message& message = shared_.block(in.peer()).message;
    if (!own.begun) {
      if (message.receiver.load() != static_cast<std::uint32_t>(me_) + 1) return false;
      require_match(peers_.members(), message.signature, *in.made);
      message.receiver.store(0, std::memory_order_relaxed);
      own.begun = true;
    }
    // After the last piece is taken, the buffer may already hold another message.
    while (own.pieces < pieces_in(in.data)) {
      if (message.written.load() <= own.pieces) return false;
      const slice part = piece_of(in.data, own.pieces);
      copy_bytes(part.data, shared_.message_piece(in.peer(), own.pieces), part.bytes());
      message.taken.store(++own.pieces);
      ring(in.peer());
    }
    return true;
  }

  rounds& peers_;
  segment& shared_;
  int me_;
  std::vector<std::uint32_t> sends_begun_;  // by peer, over the group's life

  // The call in hand.
  span<const transfer> transfers_;
  std::vector<state> states_;
  std::size_t sends_left_ = 0;
  std::size_t sending_ = transfer::none;
};

}  // namespace lockstep::detail::shm
