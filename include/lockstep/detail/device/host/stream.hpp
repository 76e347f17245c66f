// The host's counterpart of a CUDA stream: tasks that run one after another, in order.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "lockstep/detail/base/task.hpp"
#include "lockstep/detail/os/fork.hpp"

namespace lockstep::detail {

/// With a progress thread, tasks start at once; without, they run inside `join`. Thread-safe.
class host_stream {
 public:
  explicit host_stream(bool progress_thread) noexcept : wants_thread_(progress_thread) {}
  host_stream(const host_stream&) = delete;
  host_stream& operator=(const host_stream&) = delete;

  ~host_stream() {
    cancel();
    {
      const std::lock_guard lock(mutex_);
      closing_ = true;
    }
    changed_.notify_all();
    if (thread_.joinable()) thread_.join();
  }

  void submit(task work) {
    {
      const std::lock_guard lock(mutex_);
      if (wants_thread_ && !thread_.joinable()) thread_ = std::thread([this] { serve(); });
      if (!failure_) tasks_.push_back(work);
      unjoined_.store(true, std::memory_order_relaxed);
    }
    if (wants_thread_) changed_.notify_all();
  }

  /// Blocks until every task is done. Rethrows the first failure, after which later tasks were dropped.
  void join() {
    if (!unjoined_.load(std::memory_order_acquire)) return;
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !running_; });
    drain(lock);
    unjoined_.store(false, std::memory_order_release);
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

  /// Drops the tasks that have not started. Returns whether one is still running.
  bool drop_waiting() noexcept {
    const std::lock_guard lock(mutex_);
    next_ = tasks_.size();
    return running_;
  }

  /// Drops the tasks that have not started, and waits for the one that has.
  void cancel() noexcept {
    std::unique_lock lock(mutex_);
    next_ = tasks_.size();
    changed_.wait(lock, [this] { return !running_; });
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return closing_ || (!running_ && next_ < tasks_.size()); });
      if (closing_) return;
      drain(lock);
    }
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    running_ = true;
    while (next_ < tasks_.size() && !failure_) {
      const task work = tasks_[next_++];
      std::exception_ptr thrown;
      lock.unlock();
      try {
        work();
      } catch (...) {
        thrown = std::current_exception();
      }
      lock.lock();
      failure_ = std::move(thrown);
    }
    tasks_.clear();
    next_ = 0;
    running_ = false;
    changed_.notify_all();
  }

  bool wants_thread_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<task> tasks_;
  std::size_t next_ = 0;
  bool running_ = false;
  bool closing_ = false;
  std::atomic<bool> unjoined_{false};
  std::exception_ptr failure_;
  std::thread thread_;
  /// A child has no progress thread, and does not finish what another thread had begun.
  fork_hook on_fork_{[this] {
    renew(mutex_, changed_, thread_);
    if (std::exchange(wants_thread_, false) || running_) renew(tasks_, next_, running_, failure_);
  }};
};

}  // namespace lockstep::detail
