// One pass over a tensor's memory: a digest to compare between ranks, and whether all its numbers are finite.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "lockstep/detail/base/hash.hpp"
#include "lockstep/detail/checkpoint/tensor_bytes.hpp"

namespace lockstep::detail {

struct tensor_scan {
  std::uint64_t digest = 0;
  bool is_finite = true;
};

/// Masks for the numbers in a word: the lowest bit of each exponent, all its bits, and the sign above it.
struct exponent_bits {
  std::uint64_t lowest = 0;
  std::uint64_t all = 0;
  std::uint64_t signs = 0;
};

constexpr exponent_bits exponent_bits_of(dtype type) noexcept {
  switch (type) {
    case dtype::f64: return {0x0010000000000000U, 0x7ff0000000000000U, 0x8000000000000000U};
    case dtype::f32: return {0x0080000000800000U, 0x7f8000007f800000U, 0x8000000080000000U};
    case dtype::f16: return {0x0400040004000400U, 0x7c007c007c007c00U, 0x8000800080008000U};
    case dtype::bf16: return {0x0080008000800080U, 0x7f807f807f807f80U, 0x8000800080008000U};
    default: return {};
  }
}

inline tensor_scan scan_tensor(const tensor_view& view, const gpu_copies& gpu) {
  constexpr std::size_t block = 32;
  static_assert(file_chunk_bytes % block == 0);
  const exponent_bits exponents = exponent_bits_of(view.type());
  std::array<std::uint64_t, 4> lanes{1, 2, 3, 4};
  std::uint64_t carries = 0;
  for_each_chunk(view, gpu, file_chunk_bytes, [&](const std::byte* bytes, std::size_t size) {
    // Copies, which the compiler can keep in registers.
    std::array<std::uint64_t, 4> own_lanes = lanes;
    std::uint64_t own_carries = 0;
    const exponent_bits bits = exponents;
    const auto take = [&](const std::byte* from) {
      std::uint64_t* const lane = own_lanes.data();
      for (std::size_t i = 0; i < 4; ++i) {
        std::uint64_t word = 0;
        std::memcpy(&word, from + 8 * i, 8);
        // Only an exponent of all ones carries into the sign.
        own_carries |= (word & bits.all) + bits.lowest;
        const std::uint64_t product = (lane[i] ^ word) * 0x9e3779b97f4a7c15U;
        lane[i] = product ^ (product >> 29U);
      }
    };
    for (; size >= block; size -= block, bytes += block) take(bytes);
    if (size != 0) {
      std::array<std::byte, block> last{};
      std::memcpy(last.data(), bytes, size);
      take(last.data());
    }
    lanes = own_lanes;
    carries |= own_carries;
  });
  std::uint64_t digest = view.size_bytes();
  for (const std::uint64_t lane : lanes) digest = fold(digest, lane);
  return {digest, (carries & exponents.signs) == 0};
}

}  // namespace lockstep::detail
