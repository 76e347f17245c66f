// Which rank owns which elements of a bucket: for a scattered reduction, the leaf tree and a sharded optimizer alike.
#pragma once

#include <algorithm>
#include <cstddef>
#include <vector>

#include "lockstep/detail/engine/bucket_plan.hpp"
#include "lockstep/step.hpp"

namespace lockstep::detail {

/// A partition is valid until the next call of the function that gave it.
class shard_map {
 public:
  shard_map(int rank, int ranks) noexcept : rank_(rank), ranks_(ranks) {}

  /// What each rank owns of a bucket of `count` elements; the last ranks may own less.
  std::size_t stride(std::size_t count) const noexcept {
    const std::size_t even = divide_rounding_up(count, static_cast<std::size_t>(ranks_));
    return even < 1024 ? even : round_up<std::size_t>(even, 32);
  }

  partition owners(std::size_t count) { return strided(stride(count), ranks_, count, owner_offsets_); }

  /// NCCL is fastest when all shards are equal, so a flat buffer is padded to make them so.
  std::size_t padded_count(std::size_t count) const noexcept {
    return stride(count) * static_cast<std::size_t>(ranks_);
  }
  partition padded_owners(std::size_t count) {
    return strided(stride(count), ranks_, padded_count(count), padded_offsets_);
  }

  /// The parts of the parameters that this rank owns, bucket by bucket.
  std::vector<shard> own_shards(const bucket_plan& plan) {
    std::vector<shard> shards;
    std::size_t state_offset = 0;
    for (const bucket& each : plan) {
      const partition parts = owners(each.count);
      std::size_t place = 0;
      for (const bucket_piece& piece : each.pieces) {
        const std::size_t first = std::max(parts.begin(rank_), place);
        const std::size_t last = std::min(parts.end(rank_), place + piece.count);
        if (first < last) {
          shards.push_back({slot(piece.tensor), piece.offset + first - place, last - first, state_offset});
          state_offset += last - first;
        }
        place += piece.count;
      }
    }
    return shards;
  }

 private:
  int rank_;
  int ranks_;
  std::vector<std::size_t> owner_offsets_;
  std::vector<std::size_t> padded_offsets_;
};

}  // namespace lockstep::detail
