// What other layers want done when a rank leaves its job.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "lockstep/detail/control/monitor.hpp"

namespace lockstep::detail {

/// Adding is thread-safe. What a hook throws becomes a warning.
class exit_hooks {
 public:
  /// Runs first, while this rank can still reach the others. It is for work on other threads that needs them.
  /// A second call replaces the first.
  void before_leaving(std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    before_leaving_ = std::move(hook);
  }

  /// Runs once every rank has left without a fault. It is for what would block otherwise, such as MPI_Finalize.
  /// A second call replaces the first.
  void after_success(std::function<void()> hook) {
    const std::lock_guard lock(mutex_);
    after_success_ = std::move(hook);
  }

  /// Owns an object until this rank has left the job. Objects are let go in the order in which they came.
  void keep(std::shared_ptr<void> object) {
    const std::lock_guard lock(mutex_);
    kept_.push_back(std::move(object));
  }

  /// Leaves the job, and runs each hook for the only time. Only the threads that `before_leaving` ends may still be
  /// using the job. `status` is what the rank ends with.
  LOCKSTEP_DETAIL_COLD void leave(monitor& job, report_agent& report, int status, bool waits_for_all) noexcept {
    if (const auto hook = std::exchange(before_leaving_, nullptr)) warn_of_failure(job, hook);
    const bool is_first_call = !std::exchange(has_left_, true);
    std::string records;
    if (is_first_call) warn_of_failure(job, [&] { records = report.last_records(status); });
    job.leave(waits_for_all || after_success_ != nullptr, records);
    if (is_first_call && job.failed()) report.note_failure(job.cause(), false);
    if (is_first_call) report.conclude();
    for (std::shared_ptr<void>& each : kept_) each.reset();
    if (const auto hook = std::exchange(after_success_, nullptr); hook && !job.failed()) warn_of_failure(job, hook);
  }

 private:
  LOCKSTEP_DETAIL_COLD static void warn_of_failure(const monitor& job, const std::function<void()>& action) noexcept {
    try {
      action();
    } catch (const std::exception& failure) {
      job.warn(concat("warning: ", failure.what()));
    }
  }

  std::mutex mutex_;
  std::function<void()> before_leaving_;
  std::function<void()> after_success_;
  std::vector<std::shared_ptr<void>> kept_;
  bool has_left_ = false;
};

}  // namespace lockstep::detail
