// Who adds up, rounds and sends which part of a bucket on the 8-bit wire. It is a pure function of the bucket and of
// the ranks' hosts, so every rank works out its own side without talking.
//
// Each rank owns a part of the bucket. On every other host, one rank is that part's relay: it adds up its host's terms
// and sends them to the owner. On the owner's host the owner does the adding, so those terms are not rounded on the
// way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "lockstep/detail/device/int8_block.hpp"
#include "lockstep/detail/engine/shard_map.hpp"

namespace lockstep::detail {

/// The hosts of a group, as one of its ranks sees them.
class host_layout {
 public:
  /// `hosts` has a word for each rank, which is equal for the ranks of one host.
  LOCKSTEP_DETAIL_COLD host_layout(span<const std::uint64_t> hosts, int rank)
      : rank_(static_cast<std::size_t>(rank)), seats_(hosts.size()) {
    std::vector<std::size_t> firsts;  // the lowest rank of each host
    for (std::size_t each = 0; each < hosts.size(); ++each) {
      std::size_t host = 0;
      while (host < firsts.size() && hosts[firsts[host]] != hosts[each]) ++host;
      if (host == firsts.size()) firsts.push_back(each);
      if (host == sizes_.size()) sizes_.push_back(0);
      seats_[each] = sizes_[host]++;
      hosts_.push_back(host);
    }
  }

  std::size_t rank() const noexcept { return rank_; }
  std::size_t ranks() const noexcept { return hosts_.size(); }
  std::size_t hosts() const noexcept { return sizes_.size(); }
  std::size_t local_ranks() const noexcept { return sizes_[hosts_[rank_]]; }
  bool is_local(std::size_t other) const noexcept { return hosts_[other] == hosts_[rank_]; }

  /// The parts of other hosts' ranks that a rank relays, rising. A host's ranks take them in turn.
  LOCKSTEP_DETAIL_COLD std::vector<std::size_t> relayed_by(std::size_t relay) const {
    std::vector<std::size_t> owners;
    for (std::size_t owner = 0, turn = 0; owner < ranks(); ++owner) {
      if (hosts_[owner] != hosts_[relay] && turn++ % sizes_[hosts_[relay]] == seats_[relay]) owners.push_back(owner);
    }
    return owners;
  }

  /// For each rank, 1 if it relays this rank's part, else 0.
  LOCKSTEP_DETAIL_COLD std::vector<std::size_t> own_relays() const {
    std::vector<std::size_t> turns(hosts(), rank_);
    for (std::size_t each = 0; each < rank_; ++each) --turns[hosts_[each]];
    std::vector<std::size_t> relays(ranks());
    for (std::size_t each = 0; each < ranks(); ++each)
      relays[each] = !is_local(each) && turns[hosts_[each]] % sizes_[hosts_[each]] == seats_[each] ? 1 : 0;
    return relays;
  }

 private:
  std::size_t rank_;
  std::vector<std::size_t> hosts_;  // of each rank, from 0
  std::vector<std::size_t> seats_;  // of each rank, among those of its host
  std::vector<std::size_t> sizes_;  // of each host
};

/// Parts of a bucket. A piece's `tensor` is its index among the bucket's pieces.
struct bucket_parts : bucket {
  std::size_t blocks = 0;

  void add(const bucket_piece& piece) {
    pieces.push_back(piece);
    count += piece.count;
    blocks += int8_blocks_for(piece.count);
  }
  void add(const bucket_parts& others) {
    for (const bucket_piece& piece : others.pieces) add(piece);
  }
};

/// One rank's side of one bucket. The offsets are those of `partition`s.
struct int8_route {
  bucket_parts handed;   ///< What the other ranks of this host relay or own, in their order.
  bucket_parts relayed;  ///< What this rank adds up for its host, and sends on.
  bucket_parts owned;

  std::vector<std::size_t> floats_handed{0};
  std::vector<std::size_t> floats_taken{0};  ///< From each rank of this host: `relayed`, then `owned`.
  std::vector<std::size_t> bytes_sent{0};
  std::vector<std::size_t> bytes_received{0};
  std::vector<std::size_t> bytes_gathered{0};  ///< Equal for all owners, as NCCL likes them.

  /// `shards` is null unless each rank is to get only its shard.
  LOCKSTEP_DETAIL_COLD int8_route(const bucket& planned, const host_layout& layout, shard_map* shards) {
    std::size_t blocks = 0;
    for (const bucket_piece& piece : planned.pieces) blocks += int8_blocks_for(piece.count);
    const std::size_t blocks_each = divide_rounding_up(blocks, layout.ranks());
    const std::vector<bucket_parts> parts = shards != nullptr
                                                ? cut(planned, layout.ranks(), shards->stride(planned.count), 1)
                                                : cut(planned, layout.ranks(), blocks_each, int8_block::length);

    owned = parts[layout.rank()];
    std::vector<std::size_t> blocks_sent(layout.ranks());
    for (const std::size_t owner : layout.relayed_by(layout.rank())) {
      relayed.add(parts[owner]);
      blocks_sent[owner] = parts[owner].blocks;
    }
    const std::vector<std::size_t> relays = layout.own_relays();
    const auto append = [](std::vector<std::size_t>& offsets, std::size_t count) {
      offsets.push_back(offsets.back() + count);
    };
    for (std::size_t peer = 0; peer < layout.ranks(); ++peer) {
      const bool is_neighbour = layout.is_local(peer) && peer != layout.rank();
      if (is_neighbour) {
        for (const std::size_t owner : layout.relayed_by(peer)) handed.add(parts[owner]);
        handed.add(parts[peer]);
      }
      floats_handed.push_back(handed.count);
      append(floats_taken, is_neighbour ? relayed.count + owned.count : 0);
      append(bytes_sent, blocks_sent[peer] * sizeof(int8_block));
      append(bytes_received, relays[peer] * owned.blocks * sizeof(int8_block));
      append(bytes_gathered, shards != nullptr ? 0 : blocks_each * sizeof(int8_block));
    }
  }

 private:
  /// Gives each owner in turn a `share` of units. A unit is `unit_length` elements, or what is left of a piece.
  LOCKSTEP_DETAIL_COLD static std::vector<bucket_parts> cut(const bucket& planned, std::size_t owners,
                                                            std::size_t share, std::size_t unit_length) {
    std::vector<bucket_parts> parts(owners);
    std::size_t units = 0;
    for (std::size_t index = 0; index < planned.pieces.size(); ++index) {
      for (std::size_t done = 0; done < planned.pieces[index].count;) {
        const std::size_t count = std::min(planned.pieces[index].count - done, (share - units % share) * unit_length);
        parts[units / share].add(bucket_piece{index, done, count});
        units += divide_rounding_up(count, unit_length);
        done += count;
      }
    }
    return parts;
  }
};

}  // namespace lockstep::detail
