// The size of a table as it is now, which a checkpoint follows through resizes.
#pragma once

#include <cstddef>
#include <cstdint>

namespace lockstep::detail {

/// How many of the first `rows` rows belong to `owner`, when they are dealt in turn to `owners`.
constexpr std::size_t rows_dealt(std::uint64_t rows, std::uint64_t owner, std::uint64_t owners) noexcept {
  return (rows + owners - 1 - owner) / owners;
}

struct table_extent {
  std::uint64_t rows = 0;
  std::size_t width = 0;
  std::uint64_t owner = 0;  ///< This rank.
  std::uint64_t owners = 1;
  /// A resize has given rows other places, and no array has followed yet.
  bool awaits_move = false;

  std::size_t local_rows() const noexcept { return rows_dealt(rows, owner, owners); }
  std::uint64_t most_rows() const noexcept { return (std::uint64_t{1} << 59U) / width; }
};

}  // namespace lockstep::detail
