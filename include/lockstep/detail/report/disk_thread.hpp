// Keeps the report's writing away from threads that must not wait for a disk.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "lockstep/detail/control/notifier.hpp"
#include "lockstep/detail/os/threads.hpp"

namespace lockstep::detail::reporting {

LOCKSTEP_DETAIL_COLD inline void warn_of_unwritten_report(const notifier& out, const char* reason) {
  out.warn(concat("warning: ", reason, "; set LOCKSTEP_REPORT to a folder that rank 0 may write in"));
}

/// The work may outlive this, so it must own all that it uses. What it throws becomes a warning.
class disk_thread {
 public:
  static constexpr double patience_seconds = 10;

  LOCKSTEP_DETAIL_COLD disk_thread(const notifier& out, std::function<void()> work)
      : out_(out), thread_(start_service_thread("report", [out, work = std::move(work), end = end_] {
          try {
            work();
          } catch (const std::exception& failure) {
            warn_of_unwritten_report(out, failure.what());
          }
          const std::lock_guard lock(end->mutex);
          end->has_come = true;
          end->changed.notify_all();
        })) {}
  disk_thread(const disk_thread&) = delete;
  disk_thread& operator=(const disk_thread&) = delete;
  ~disk_thread() { is_done() ? thread_.join() : thread_.detach(); }

  bool is_done() const {
    const std::lock_guard lock(end_->mutex);
    return end_->has_come;
  }

  /// A disk that hangs must not keep a job from ending.
  LOCKSTEP_DETAIL_COLD void wait() const {
    std::unique_lock lock(end_->mutex);
    for (awake_clock clock; !end_->has_come; end_->changed.wait_for(lock, std::chrono::milliseconds(250))) {
      if (clock.now() >= patience_seconds) return warn_of_unwritten_report(out_, "the report's disk does not answer");
    }
  }

 private:
  struct ending {
    std::mutex mutex;
    std::condition_variable changed;
    bool has_come = false;
  };

  notifier out_;
  std::shared_ptr<ending> end_ = std::make_shared<ending>();
  std::thread thread_;
};

}  // namespace lockstep::detail::reporting
