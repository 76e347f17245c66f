// The one exception type that the library throws.
#pragma once

#include <cstdint>
#include <optional>
#include <stdexcept>
#include <string>

#include "lockstep/detail/base/attributes.hpp"
#include "lockstep/detail/base/text.hpp"
#include "lockstep/rank.hpp"

namespace lockstep {

enum class error_kind : std::uint8_t {
  usage,      ///< A bad argument, or a call out of order. Nothing was sent, and the job may go on.
  launch,     ///< The job could not start.
  mismatch,   ///< Ranks made different calls, or hold different models.
  rank_lost,  ///< A rank died, threw, left early or became unreachable.
  timeout,    ///< A wait passed its deadline.
  system,     ///< The operating system, CUDA, NCCL or MPI refused something.
  data,       ///< A file or a sample could not be read or written.
};

/// `what()` gives the rank at fault where one is known, then the cause and the fix.
class LOCKSTEP_DETAIL_EXPORT error : public std::runtime_error {
 public:
  LOCKSTEP_DETAIL_COLD error(error_kind kind, const std::string& message) : std::runtime_error(message), kind_(kind) {}
  LOCKSTEP_DETAIL_COLD error(error_kind kind, global_rank rank, const std::string& message)
      : std::runtime_error(detail::concat("rank ", rank.value(), ": ", message)), kind_(kind), rank_(rank) {}

  error_kind kind() const noexcept { return kind_; }

  /// The rank at fault, which need not be the one that throws. It is a rank of the job, also in a group.
  std::optional<global_rank> rank() const noexcept { return rank_; }

 private:
  error_kind kind_;
  std::optional<global_rank> rank_;
};

}  // namespace lockstep
