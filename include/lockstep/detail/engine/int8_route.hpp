// Who adds up, rounds and sends which part of a bucket on the 8-bit wire. It is a pure function of the bucket and of
// the ranks' hosts, so every rank works out its own side without talking.
//
// Each rank owns a part of the bucket. On every other host, one rank is that part's relay: it adds up its host's terms
// and sends them to the owner. On the owner's host the owner does the adding, so those terms are not rounded on the
// way.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "lockstep/detail/device/int8_block.hpp"
#include "lockstep/detail/engine/shard_map.hpp"
#include "lockstep/detail/transport/hierarchy/host_map.hpp"

namespace lockstep::detail {

/// A host's ranks take the parts of all other ranks in turn. Gives the index among `host` of `owner`'s relay.
inline std::size_t relay_index(const std::vector<int>& host, int owner) noexcept {
  const auto passed_over = std::lower_bound(host.begin(), host.end(), owner) - host.begin();
  return static_cast<std::size_t>(owner - passed_over) % host.size();
}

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
  LOCKSTEP_DETAIL_COLD int8_route(const bucket& planned, const host_map& hosts, int rank, int ranks,
                                  const shard_map* shards) {
    const auto owners = static_cast<std::size_t>(ranks);
    std::size_t blocks = 0;
    for (const bucket_piece& piece : planned.pieces) blocks += int8_blocks_for(piece.count);
    const std::size_t blocks_each = divide_rounding_up(blocks, owners);
    const std::vector<bucket_parts> parts = shards != nullptr ? cut(planned, owners, shards->stride(planned.count), 1)
                                                              : cut(planned, owners, blocks_each, int8_block::length);
    const auto part_of = [&](int owner) -> const bucket_parts& { return parts[static_cast<std::size_t>(owner)]; };
    const auto relays = [&](int local, int owner) {
      return hosts.local_rank(owner) < 0 && hosts.local()[relay_index(hosts.local(), owner)] == local;
    };
    const auto add_relayed = [&](int local, bucket_parts& to) {
      for (int owner = 0; owner < ranks; ++owner) {
        if (relays(local, owner)) to.add(part_of(owner));
      }
    };
    add_relayed(rank, relayed);
    owned = part_of(rank);

    std::vector<std::size_t> blocks_from(owners);
    for (std::size_t distance = 1; distance < hosts.hosts(); ++distance) {
      const std::vector<int>& host = hosts.ahead(distance);
      blocks_from[static_cast<std::size_t>(host[relay_index(host, rank)])] = owned.blocks;
    }
    const auto append = [](std::vector<std::size_t>& offsets, std::size_t count) {
      offsets.push_back(offsets.back() + count);
    };
    for (int peer = 0; peer < ranks; ++peer) {
      const bool is_neighbour = hosts.local_rank(peer) >= 0 && peer != rank;
      if (is_neighbour) {
        add_relayed(peer, handed);
        handed.add(part_of(peer));
      }
      floats_handed.push_back(handed.count);
      append(floats_taken, is_neighbour ? relayed.count + owned.count : 0);
      append(bytes_sent, relays(rank, peer) ? part_of(peer).blocks * sizeof(int8_block) : 0);
      append(bytes_received, blocks_from[static_cast<std::size_t>(peer)] * sizeof(int8_block));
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
