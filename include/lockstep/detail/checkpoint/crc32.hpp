// The CRC-32 of zlib and gzip, so that any language can check a checkpoint.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "lockstep/detail/base/bits.hpp"

namespace lockstep::detail {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "lockstep's files need a little-endian machine");

using crc_tables = std::array<std::array<std::uint32_t, 256>, 8>;

/// Table k holds the remainder of a byte followed by k zero bytes.
constexpr crc_tables make_crc_tables() noexcept {
  crc_tables tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1U) ^ ((remainder & 1U) != 0 ? 0xedb88320U : 0U);
      table[byte] = remainder;
    }
  }
  return tables;
}

/// Extends `crc`, which starts at 0, by more bytes.
inline std::uint32_t extend_crc32(std::uint32_t crc, const void* data, std::size_t size) noexcept {
  static constexpr crc_tables tables = make_crc_tables();
  const auto* bytes = static_cast<const std::uint8_t*>(data);
  crc = ~crc;
  for (; size >= 8; size -= 8, bytes += 8) {
    const std::uint64_t word = load_unaligned<std::uint64_t>(bytes) ^ crc;
    const auto term = [word](unsigned byte) { return tables[7 - byte][(word >> (8 * byte)) & 0xffU]; };
    crc = term(0) ^ term(1) ^ term(2) ^ term(3) ^ term(4) ^ term(5) ^ term(6) ^ term(7);
  }
  for (; size > 0; --size, ++bytes) crc = tables[0][(crc ^ *bytes) & 0xffU] ^ (crc >> 8U);
  return ~crc;
}

}  // namespace lockstep::detail
