// Moves data between pairs of ranks over shared memory: all-to-all, send and receive.
#pragma once

#include <algorithm>

#include "lockstep/detail/device/host/reduce.hpp"
#include "lockstep/detail/transport/shm/rounds.hpp"

namespace lockstep::detail::shm {

/// Leads each slot in the first round of an all-to-all.
struct pair_counts {
  std::uint64_t sent;
  std::uint64_t expected;
};

/// Every rank can read every pair's counts, so all name the same pair.
LOCKSTEP_DETAIL_COLD inline void raise_uneven_pair(rounds& peers, const call& made) {
  const auto counts_of = [&](int rank, int peer) {
    return load_unaligned<pair_counts>(peers.slot_held_by(peer, rank));
  };
  for (int from = 0; from < peers.size(); ++from) {
    for (int to = 0; to < peers.size(); ++to) {
      if (from == to || counts_of(from, to).sent == counts_of(to, from).expected) continue;
      peers.monitor().raise(error(error_kind::mismatch, global_rank(from),
                                  concat("sends ", counts_of(from, to).sent, " elements to rank ", to,
                                         ", which expects ", counts_of(to, from).expected, ", in ", describe(made),
                                         "; each pair of ranks must agree on its count")));
    }
  }
}

inline void all_to_all(rounds& peers, const call& made, slice out, partition sent, slice in, partition received) {
  const int me = peers.rank();
  const std::size_t piece = (peers.slot_bytes() - sizeof(pair_counts)) / size_of(out.type);
  const auto piece_of = [piece](const slice& whole, partition parts, int peer, std::size_t index) {
    const std::size_t begin = std::min(parts.count(peer), index * piece);
    return whole.part(parts.begin(peer) + begin, std::min(piece, parts.count(peer) - begin));
  };

  std::size_t pieces = 1;
  for (std::size_t index = 0; index < pieces; ++index) {
    std::uint64_t longest = 0;
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer == me) continue;
      std::byte* to = peers.slot(peer);
      const slice part = piece_of(out, sent, peer, index);
      store_unaligned(to, pair_counts{sent.count(peer), received.count(peer)});
      copy_in_cache(to + sizeof(pair_counts), part.data, part.bytes());
      longest = std::max<std::uint64_t>(longest, sent.count(peer));
    }
    if (index == 0) {
      peers.open(made, longest);
      std::uint64_t balance = 0;
      for (int peer = 0; peer < peers.size(); ++peer) {
        balance += peers.mail(peer).balance;
        pieces = std::max(pieces, divide_rounding_up<std::size_t>(peers.mail(peer).note, piece));
      }
      if (balance != 0) raise_uneven_pair(peers, made);
      copy_bytes(in.at(received.begin(me)), out.at(sent.begin(me)), received.part_of(in, me).bytes());
    } else {
      peers.next();
    }
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer == me) continue;
      const slice part = piece_of(in, received, peer, index);
      copy_in_cache(part.data, peers.slot(peer) + sizeof(pair_counts), part.bytes());
    }
  }
}

/// An empty message is one empty piece, so that both sides still meet.
inline std::uint32_t message_pieces(const slice& data) noexcept {
  return static_cast<std::uint32_t>(
      std::max<std::size_t>(1, divide_rounding_up(data.bytes(), segment::message_piece_bytes)));
}

inline slice message_piece(const slice& data, std::uint32_t piece) noexcept {
  const std::size_t length = segment::message_piece_bytes / size_of(data.type);
  return data.part(piece * length, std::min(length, data.count - piece * length));
}

inline void send(rounds& peers, const call& made, slice out) {
  outgoing_message& message = peers.shared().block(peers.rank()).message;
  const std::uint32_t pieces = message_pieces(out);
  message.signature = made.signature;
  message.taken.value.store(0, std::memory_order_relaxed);
  for (std::uint32_t piece = 0; piece < pieces; ++piece) {
    peers.wait().until(message.taken, [piece](std::uint32_t taken) { return taken + 2 > piece; });
    const slice part = message_piece(out, piece);
    copy_bytes(peers.shared().message_piece(peers.rank(), piece), part.data, part.bytes());
    message.written.post(piece + 1);
    if (piece == 0) message.receiver.post(static_cast<std::uint32_t>(made.signature.root) + 1);
  }
  peers.wait().until(message.taken, [pieces](std::uint32_t taken) { return taken == pieces; });
}

inline void receive(rounds& peers, const call& made, slice in) {
  const int sender = made.signature.root;
  outgoing_message& message = peers.shared().block(sender).message;
  const auto me = static_cast<std::uint32_t>(peers.rank());
  peers.wait().until(message.receiver, [me](std::uint32_t receiver) { return receiver == me + 1; });
  if (message.signature.count != in.count || message.signature.type != in.type) {
    peers.monitor().raise(error(error_kind::mismatch, global_rank(sender),
                                concat("called ", describe(message.signature), ", but rank ", me, " called ",
                                       describe(made), "; both sides must give the same size and dtype")));
  }
  message.receiver.value.store(0, std::memory_order_relaxed);
  for (std::uint32_t piece = 0; piece < message_pieces(in); ++piece) {
    peers.wait().until(message.written, [piece](std::uint32_t written) { return written > piece; });
    const slice part = message_piece(in, piece);
    copy_bytes(part.data, peers.shared().message_piece(sender, piece), part.bytes());
    message.taken.post(piece + 1);
  }
}

}  // namespace lockstep::detail::shm
