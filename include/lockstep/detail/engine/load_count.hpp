// Tells what is carried from step to step that the rank has loaded a checkpoint since.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

#include "lockstep/detail/group/job_runtime.hpp"

namespace lockstep::detail {

/// All that a rank makes share one count, whatever their groups and threads.
class load_count {
 public:
  LOCKSTEP_DETAIL_COLD explicit load_count(job_runtime& job)
      : count_(job.shared<std::atomic<std::uint64_t>>("loads", 0U)), seen_(*count_) {}

  void add() noexcept { ++*count_; }

  /// Since this one was made, or last caught up.
  bool has_grown() const noexcept { return *count_ != seen_; }
  void catch_up() noexcept { seen_ = *count_; }

 private:
  std::shared_ptr<std::atomic<std::uint64_t>> count_;
  std::uint64_t seen_;
};

}  // namespace lockstep::detail
