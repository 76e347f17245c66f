// A hash, and a shuffle made from it. They decide what stored weights have not been trained on, so neither may change.
#pragma once

#include <cstdint>
#include <string_view>

namespace embedding {

inline constexpr std::uint64_t golden_gamma = 0x9e3779b97f4a7c15U;

/// SplitMix64's finaliser.
constexpr std::uint64_t mix(std::uint64_t x) noexcept {
  x = (x ^ (x >> 30U)) * 0xbf58476d1ce4e5b9U;
  x = (x ^ (x >> 27U)) * 0x94d049bb133111ebU;
  return x ^ (x >> 31U);
}

/// Folds a value into a running hash. The order of values matters.
constexpr std::uint64_t fold(std::uint64_t hash, std::uint64_t value) noexcept {
  return mix(mix(hash + golden_gamma) ^ value);
}

constexpr std::uint64_t fold_text(std::uint64_t hash, std::string_view text) noexcept {
  for (const char letter : text) hash = fold(hash, static_cast<unsigned char>(letter));
  return hash;
}

/// A keyed bijection of [0, size) that needs no table: a Feistel network over a grid of at least `size` cells.
class permutation {
 public:
  permutation(std::uint64_t size, std::uint64_t key) noexcept : size_(size), key_(fold(key, size)) {
    if (size < 2) return;
    unsigned bits = 1;
    while (((size - 1) >> bits) != 0) ++bits;
    column_bits_ = (bits + 1) / 2;
    rows_ = ((size - 1) >> column_bits_) + 1;
    rounds_ = bits <= 8 ? 16 : bits <= 16 ? 5 : 3;  // small grids mix more slowly
  }

  /// `place` must be below the size.
  std::uint64_t operator()(std::uint64_t place) const noexcept {
    do {
      place = scramble(place);
    } while (place >= size_);
    return place;
  }

 private:
  std::uint64_t scramble(std::uint64_t cell) const noexcept {
    const std::uint64_t column_mask = (std::uint64_t{1} << column_bits_) - 1;
    std::uint64_t column = cell & column_mask;
    std::uint64_t row = cell >> column_bits_;
    std::uint64_t key = key_;
    for (unsigned round = 0; round < rounds_; ++round, key += 2 * golden_gamma) {
      row += (mix(key ^ column) >> 32U) * rows_ >> 32U;
      if (row >= rows_) row -= rows_;
      column = (column + mix((key + golden_gamma) ^ row)) & column_mask;
    }
    return row << column_bits_ | column;
  }

  std::uint64_t size_;
  std::uint64_t key_;
  std::uint64_t rows_ = 1;
  unsigned column_bits_ = 0;
  unsigned rounds_ = 0;
};

}  // namespace embedding
