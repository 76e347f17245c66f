// A save that goes on while the program trains.
#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <tuple>
#include <utility>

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
      is_done_ = true;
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
  bool is_running() const noexcept { return !is_done_ && !is_in_forked_child(); }

  /// Blocks until the work is done, and gives what it threw. A forked child has no such thread, and does not wait.
  std::exception_ptr finish() {
    if (is_in_forked_child()) return nullptr;
    const std::lock_guard lock(joining_);
    if (thread_->joinable()) thread_->join();
    return failure_;
  }

 private:
  bool is_in_forked_child() const noexcept { return ::getpid() != process_; }

  const std::string place_;
  const pid_t process_ = ::getpid();
  std::exception_ptr failure_;
  std::atomic<bool> is_done_{false};
  std::mutex joining_;
  std::unique_ptr<std::thread> thread_;
};

}  // namespace lockstep::detail
