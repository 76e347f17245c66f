// All-to-all over shared memory.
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
      peers.monitor().raise(
          error(error_kind::mismatch, peers.members().job_rank(from),
                concat("sends ", counts_of(from, to).sent, " elements to rank ", peers.members().job_rank(to).value(),
                       ", which expects ", counts_of(to, from).expected, ", in ", describe(made),
                       peers.members().suffix(), "; each pair of ranks must agree on its count")));
    }
  }
}

/// `outgoing(peer)` and `incoming(peer)` give slices of the call's dtype.
template <class Outgoing, class Incoming>
void all_to_all(rounds& peers, const call& made, const Outgoing& outgoing, const Incoming& incoming) {
  const int me = peers.rank();
  const std::size_t piece = (peers.slot_bytes() - sizeof(pair_counts)) / size_of(made.signature.type);
  const auto piece_of = [piece](const slice& whole, std::size_t index) {
    const std::size_t begin = std::min(whole.count, index * piece);
    return whole.part(begin, std::min(piece, whole.count - begin));
  };

  std::size_t pieces = 1;
  for (std::size_t index = 0; index < pieces; ++index) {
    std::uint64_t longest = 0;
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer == me) continue;
      std::byte* to = peers.slot(peer);
      const slice part = piece_of(outgoing(peer), index);
      store_unaligned(to, pair_counts{outgoing(peer).count, incoming(peer).count});
      copy_in_cache(to + sizeof(pair_counts), part.data, part.bytes());
      longest = std::max<std::uint64_t>(longest, outgoing(peer).count);
    }
    if (index == 0) {
      peers.open(made, longest);
      std::uint64_t balance = 0;
      for (int peer = 0; peer < peers.size(); ++peer) {
        balance += peers.mail(peer).balance;
        pieces = std::max(pieces, divide_rounding_up<std::size_t>(peers.mail(peer).note, piece));
      }
      if (balance != 0) raise_uneven_pair(peers, made);
      copy_bytes(incoming(me).data, outgoing(me).data, incoming(me).bytes());
    } else {
      peers.next();
    }
    for (int peer = 0; peer < peers.size(); ++peer) {
      if (peer == me) continue;
      const slice part = piece_of(incoming(peer), index);
      copy_in_cache(part.data, peers.slot(peer) + sizeof(pair_counts), part.bytes());
    }
  }
}

}  // namespace lockstep::detail::shm
