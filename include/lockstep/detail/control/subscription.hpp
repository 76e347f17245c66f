// Callbacks that the monitor runs, each kept for as long as its subscription lives.
#pragma once

#include <cstdint>
#include <functional>
#include <list>
#include <mutex>
#include <utility>

#include "lockstep/detail/os/fork.hpp"

namespace lockstep::detail {

class callback_list {
 public:
  std::uint64_t add(std::function<void()> callback) {
    const std::lock_guard lock(mutex_);
    if (closed_) callback();
    callbacks_.push_back({++added_, std::move(callback)});
    return added_;
  }

  /// Waits for a run on another thread to end.
  void remove(std::uint64_t id) noexcept {
    const std::lock_guard lock(mutex_);
    callbacks_.remove_if([id](const entry& each) { return each.id == id; });
  }

  void run() {
    const std::lock_guard lock(mutex_);
    for (const entry& each : callbacks_) each.callback();
  }

  /// Runs each callback for the only time, whatever the others throw. One that is added later runs at once.
  LOCKSTEP_DETAIL_COLD void run_once() noexcept {
    const std::lock_guard lock(mutex_);
    if (std::exchange(closed_, true)) return;
    for (const entry& each : callbacks_) {
      try {
        each.callback();
      } catch (...) {  // NOLINT(bugprone-empty-catch): the job has already failed, for a better reason.
      }
    }
  }

 private:
  struct entry {
    std::uint64_t id;
    std::function<void()> callback;
  };

  std::recursive_mutex mutex_;
  std::list<entry> callbacks_;
  std::uint64_t added_ = 0;
  bool closed_ = false;
  /// The callbacks are the parent's business.
  fork_hook on_fork_{[this] { renew(mutex_, callbacks_); }};
};

/// Once it is destroyed or reset, its callback is not running and will not run again. A callback must not end
/// its own subscription.
class subscription {
 public:
  subscription() noexcept = default;
  subscription(callback_list& list, std::function<void()> callback)
      : list_(&list), id_(list.add(std::move(callback))) {}
  subscription(subscription&& other) noexcept : list_(std::exchange(other.list_, nullptr)), id_(other.id_) {}
  subscription& operator=(subscription&& other) noexcept {
    if (this != &other) {
      reset();
      list_ = std::exchange(other.list_, nullptr);
      id_ = other.id_;
    }
    return *this;
  }
  ~subscription() { reset(); }

  void reset() noexcept {
    if (list_ != nullptr) std::exchange(list_, nullptr)->remove(id_);
  }

 private:
  callback_list* list_ = nullptr;
  std::uint64_t id_ = 0;
};

}  // namespace lockstep::detail
