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

  /// Each rank's data goes to rank 0 with its notice that it is leaving, so this needs no collective.
  /// `on_rank0` gets it in rank order, unless the job has failed. A second call replaces the first.
  void collect(std::function<std::string()> on_each_rank,
               std::function<void(const std::vector<std::string>&)> on_rank0) {
    const std::lock_guard lock(mutex_);
    on_each_rank_ = std::move(on_each_rank);
    on_rank0_ = std::move(on_rank0);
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
  /// using the job.
  LOCKSTEP_DETAIL_COLD void leave(monitor& job, int rank, bool waits_for_all) noexcept {
    if (const auto hook = std::exchange(before_leaving_, nullptr)) warn_of_failure(job, hook);
    std::string own;
    if (on_each_rank_) warn_of_failure(job, [&] { own = std::exchange(on_each_rank_, nullptr)(); });
    std::vector<std::string> all = job.leave(waits_for_all || after_success_ != nullptr, own);
    if (const auto on_rank0 = std::exchange(on_rank0_, nullptr); on_rank0 && rank == 0 && !job.failed()) {
      warn_of_failure(job, [&] { on_rank0(all.empty() ? std::vector{own} : all); });
    }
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
  std::function<std::string()> on_each_rank_;
  std::function<void(const std::vector<std::string>&)> on_rank0_;
  std::function<void()> after_success_;
  std::vector<std::shared_ptr<void>> kept_;
};

}  // namespace lockstep::detail
