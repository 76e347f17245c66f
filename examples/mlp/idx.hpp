// The IDX files of MNIST and its relatives.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace mlp {

inline constexpr std::uint64_t max_idx_bytes = std::uint64_t{8} << 30U;

struct idx_array {
  std::vector<std::uint64_t> shape;
  std::vector<std::uint8_t> bytes;
};

/// Reads an array of unsigned bytes, gzipped or not. Throws a lockstep::error that names the file unless it is whole.
idx_array read_idx(const std::string& path);

}  // namespace mlp
