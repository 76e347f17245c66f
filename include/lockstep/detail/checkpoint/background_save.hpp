// A save that goes on while the program trains.
#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

#include "lockstep/detail/control/monitor.hpp"
#include "lockstep/detail/os/fork.hpp"
#include "lockstep/detail/os/threads.hpp"

namespace lockstep::detail {

/// Thread-safe. Call `finish` before it is destroyed.
class background_save {
 public:
  background_save(std::string place, std::function<void()> work) : place_(std::move(place)) {
    thread_ = std::make_unique<std::thread>(start_service_thread("save", [this, work = std::move(work)] {
      try {
        work();
      } catch (...) {
        failure_ = std::current_exception();
      }
    }));
    // Other ranks wait for this thread, so the search for deadlocks must not pass it over as a service thread.
    ::pthread_setname_np(thread_->native_handle(), "lockstep-save");
  }
  background_save(const background_save&) = delete;
  background_save& operator=(const background_save&) = delete;
  ~background_save() {
    if (is_in_forked_child()) std::ignore = thread_.release();
  }

  /// The folder's absolute path.
  const std::string& place() const noexcept { return place_; }

  /// Blocks until the work is done. A forked child has no such thread, and does not wait.
  void finish() {
    if (is_in_forked_child()) return;
    const std::lock_guard lock(mutex_);
    if (thread_->joinable()) thread_->join();
  }

  /// Finishes, and throws what the work threw, but only once.
  void finish_or_throw() {
    if (is_in_forked_child()) return;
    finish();
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  /// For when nobody is left to catch a failure: the job must not pass for a success.
  void finish_or_fail(monitor& job) noexcept {
    try {
      finish_or_throw();
    } catch (const std::exception& failure) {
      if (job.failed()) return;
      job.report(error(error_kind::data, concat("the last save in the background failed: ", failure.what())));
    }
  }

 private:
  bool is_in_forked_child() const noexcept { return process_.is_inherited(); }

  const std::string place_;
  process_mark process_;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace lockstep::detail
