// Who waits for whom, and who is silent, in a job that has not failed yet.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "lockstep/detail/control/call.hpp"

namespace lockstep::detail {

/// Ranks that are in the same call, at the same line.
struct open_wait {
  std::string call;
  std::string file;
  int line = 0;  ///< 0 where the place is not known.
  std::string group;
  std::vector<int> ranks{};
  std::vector<int> awaited{};  ///< Empty if all have arrived, or if rank 0 is silent: only it knows.
  double seconds = 0;          ///< The longest of their waits; 0 if rank 0 is silent.

  LOCKSTEP_DETAIL_COLD static open_wait in(const detail::call& made, const std::string& group) {
    const int line = static_cast<int>(made.site.line);
    return {describe(made.signature, made.unit_name), line == 0 ? "" : made.site.file, line, group};
  }
};

/// Empty while a job moves.
struct standstill {
  /// Shorter waits are part of training.
  static constexpr double least_seconds = 1;
  static constexpr std::size_t most_waits = 256;

  std::vector<open_wait> waits;
  std::size_t unlisted_waits = 0;
  std::vector<int> silent_ranks;
};

}  // namespace lockstep::detail
