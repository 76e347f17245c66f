// Keeps a rank that was put out of its job, and wakes, from harming the saves of the job that went on.
#pragma once

#include <cstdint>
#include <string>

#include "lockstep/detail/checkpoint/folder_lock.hpp"

namespace lockstep::detail {

/// Where a job stands among those that take each other's place after a loss. A stalled host cannot be killed from
/// outside, so a later job takes its lock away and only then clears up; and a job reads the lock between deciding on a
/// change and making it. Whenever the stalled one wakes, it thus sees its successor, or changes only what that has
/// already dealt with.
struct succession {
  std::uint64_t launch = 0;
  std::uint64_t job = 0;  ///< 0 for a job that has no successors.

  /// The last line of the lock's file.
  std::string line() const { return job == 0 ? "" : concat(prefix(), job, "\n"); }

  /// The number of the job that wrote this in a lock, or 0 if that is not of the same launch.
  std::uint64_t job_of(const std::string& holder) const {
    const std::size_t at = job == 0 ? std::string::npos : holder.find(prefix());
    if (at == std::string::npos) return 0;
    const std::string_view rest = std::string_view(holder).substr(at + prefix().size());
    return static_cast<std::uint64_t>(parse_integer(rest.substr(0, rest.find('\n'))).value_or(0));
  }

  void require_no_successor(const std::string& folder) const {
    if (job == 0 || job_of(folder_lock::holder_of(folder)) <= job) return;
    throw error(error_kind::data,
                concat("the job has gone on without this rank, which leaves the checkpoint ", folder, " alone"));
  }

 private:
  std::string prefix() const { return concat("launch ", launch, " job "); }
};

}  // namespace lockstep::detail
