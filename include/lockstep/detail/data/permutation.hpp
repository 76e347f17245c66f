// A shuffle without a table. Checkpoints store only a place in it, so it is a stored format: it never changes.
#pragma once

#include <cstdint>

#include "lockstep/detail/base/bits.hpp"
#include "lockstep/detail/base/hash.hpp"

namespace lockstep::detail {

/// A keyed bijection of [0, size), for sizes up to 2^63.
///
/// It is a Feistel network over a grid of 2^k columns and just enough rows to hold `size` cells. Fewer than one
/// row's cells lie outside, so walking on from those is rare, where a domain of 2^n would waste up to half.
class permutation {
 public:
  static constexpr std::uint64_t max_size = std::uint64_t{1} << 63U;

  /// The identity.
  constexpr permutation() noexcept = default;

  constexpr permutation(std::uint64_t size, std::uint64_t key) noexcept : size_(size), key_(fold(key, size)) {
    if (size < 2) return;
    unsigned bits = 1;
    while (((size - 1) >> bits) != 0) ++bits;
    column_bits_ = (bits + 1) / 2;
    rows_ = ((size - 1) >> column_bits_) + 1;
    // A round leaves two cells' distance alone once in about sqrt(size) keys, so small grids need more rounds.
    round_pairs_ = bits <= 8 ? 16 : bits <= 16 ? 5 : 3;
  }

  /// What stands at `place`, which must be below the size.
  LOCKSTEP_DETAIL_HOST_DEVICE constexpr std::uint64_t operator()(std::uint64_t place) const noexcept {
    if (round_pairs_ == 0) return place;
    do {
      place = scramble(place);
    } while (place >= size_);
    return place;
  }

 private:
  LOCKSTEP_DETAIL_HOST_DEVICE constexpr std::uint64_t scramble(std::uint64_t cell) const noexcept {
    constexpr std::uint64_t key_step = 0x9e3779b97f4a7c15U;
    const std::uint64_t column_mask = (std::uint64_t{1} << column_bits_) - 1;
    std::uint64_t column = cell & column_mask;
    std::uint64_t row = cell >> column_bits_;
    std::uint64_t key = key_;
    for (unsigned pair = 0; pair < round_pairs_; ++pair, key += 2 * key_step) {
      row += (mix(key ^ column) >> 32U) * rows_ >> 32U;
      row = row < rows_ ? row : row - rows_;
      column = (column + mix((key + key_step) ^ row)) & column_mask;
    }
    return row << column_bits_ | column;
  }

  std::uint64_t size_ = 0;
  std::uint64_t key_ = 0;
  std::uint64_t rows_ = 1;
  unsigned column_bits_ = 0;
  unsigned round_pairs_ = 0;
};

}  // namespace lockstep::detail
