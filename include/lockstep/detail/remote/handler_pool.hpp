// The threads that run a rank's handlers, in the order in which their calls came. A handler runs only while it has a
// turn. It gives that up while it waits for another rank, so that a call which comes back to this one can be served.
#pragma once

#include <pthread.h>

#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/detail/remote/mailbox.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class handler_pool {
 public:
  /// What a thread of a pool knows of itself.
  struct worker {
    handler_pool& pool;
    mailbox::attention attention;
    int depth = 0;  ///< Of the calls that its handler makes.
  };

  /// Null on any other thread.
  static worker*& this_worker() noexcept {
    thread_local worker* own = nullptr;
    return own;
  }

  /// On a handler's thread, another may run while this lives.
  class pause {
   public:
    pause() noexcept : own_(this_worker()) {
      if (own_ != nullptr) own_->pool.give_turn(*own_);
    }
    pause(const pause&) = delete;
    pause& operator=(const pause&) = delete;
    ~pause() {
      if (own_ != nullptr) own_->pool.retake_turn();
    }

   private:
    worker* own_;
  };

  /// `run` does not throw. Handlers get the signal mask of the thread that calls this.
  handler_pool(mailbox& mail, int turns, std::function<void(incoming_call&)> run)
      : mailbox_(mail), free_turns_(turns), all_turns_(turns), run_(std::move(run)) {
    ::pthread_sigmask(SIG_SETMASK, nullptr, &signal_mask_);
  }

  /// Once the pool has stopped, the call is dropped.
  void submit(std::unique_ptr<incoming_call> call) {
    const std::lock_guard lock(mutex_);
    if (is_stopped_) return;
    queue_.push_back(std::move(call));
    find_worker();
  }

  /// Whether no handler runs, or waits to.
  bool is_idle() const {
    const std::lock_guard lock(mutex_);
    return queue_.empty() && free_turns_ == all_turns_ && paused_ == 0;
  }

  /// Throws if a handler has lacked a thread. That is found where nothing may fail the job.
  void check() const {
    const std::lock_guard lock(mutex_);
    if (thread_failure_.empty()) return;
    throw error(error_kind::system,
                concat("cannot start a thread for a remote call's handler: ", thread_failure_,
                       "; each handler that waits in a call keeps one, and `ulimit -u` limits them"));
  }

  /// Starts no more handlers. It does not block.
  void stop() noexcept {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    has_work_.store(true);
    work_came_.notify_all();
  }

  /// After `stop`: waits for the handlers that have begun, and drops the rest.
  void join() noexcept {
    for (std::thread& each : threads_) each.join();
    threads_.clear();
    std::deque<std::unique_ptr<incoming_call>> dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(queue_);
  }

 private:
  /// After a call, the next is often close behind.
  static constexpr double polling_seconds = 200e-6;

  // These two need the mutex.
  bool can_start() const noexcept { return !queue_.empty() && free_turns_ > resuming_; }

  void find_worker() noexcept {
    if (!can_start() || is_stopped_) return;
    has_work_.store(true, std::memory_order_release);
    if (is_one_polling_ || starting_ != 0) return;
    if (sleeping_ != 0) return work_came_.notify_one();
    try {
      threads_.emplace_back([this] { work(); });
      ++starting_;
    } catch (const std::exception& failure) {
      thread_failure_ = failure.what();
    }
  }

  void give_turn(worker& own) noexcept {
    own.attention.end();
    const std::lock_guard lock(mutex_);
    ++free_turns_;
    ++paused_;
    if (resuming_ != 0) turn_came_.notify_one();
    find_worker();
  }

  void retake_turn() noexcept {
    std::unique_lock lock(mutex_);
    ++resuming_;
    turn_came_.wait(lock, [this] { return free_turns_ != 0; });
    --resuming_;
    --free_turns_;
    --paused_;
  }

  /// Its name has no "lockstep:", since a handler may make a collective, and so counts in the search for a deadlock.
  void work() noexcept {
    ::pthread_setname_np(::pthread_self(), "remote handler");
    ::pthread_sigmask(SIG_SETMASK, &signal_mask_, nullptr);
    worker own{*this, mailbox::attention(mailbox_)};
    this_worker() = &own;
    std::unique_lock lock(mutex_);
    --starting_;
    for (bool should_poll = false; !is_stopped_;) {
      if (can_start()) {
        run_next(own, lock);
        should_poll = true;
      } else if (std::exchange(should_poll, false)) {
        poll_for_work(own, lock);
      } else {
        ++sleeping_;
        work_came_.wait(lock);
        --sleeping_;
      }
    }
    lock.unlock();
  }

  void run_next(worker& own, std::unique_lock<std::mutex>& lock) noexcept {
    std::unique_ptr<incoming_call> call = std::move(queue_.front());
    queue_.pop_front();
    --free_turns_;
    find_worker();
    lock.unlock();
    own.attention.end();
    own.depth = call->depth + 1;
    run_(*call);
    call.reset();
    lock.lock();
    ++free_turns_;
    if (resuming_ != 0) turn_came_.notify_one();
  }

  void poll_for_work(worker& own, std::unique_lock<std::mutex>& lock) noexcept {
    const bool polls = !std::exchange(is_one_polling_, true);
    if (polls) has_work_.store(false, std::memory_order_relaxed);
    lock.unlock();
    if (polls) own.attention.poll_until([this] { return has_work_.load(std::memory_order_acquire); }, polling_seconds);
    own.attention.end();
    lock.lock();
    if (polls) is_one_polling_ = false;
  }

  mailbox& mailbox_;
  sigset_t signal_mask_{};

  mutable std::mutex mutex_;
  std::condition_variable work_came_;
  std::condition_variable turn_came_;
  std::deque<std::unique_ptr<incoming_call>> queue_;
  int free_turns_;
  const int all_turns_;
  int paused_ = 0;    ///< Handlers that have begun, and have no turn.
  int resuming_ = 0;  ///< Those of them that want one back. They come before any call in the queue.
  int sleeping_ = 0;
  int starting_ = 0;
  bool is_one_polling_ = false;
  bool is_stopped_ = false;
  std::atomic<bool> has_work_{false};
  std::string thread_failure_;
  std::vector<std::thread> threads_;
  const std::function<void(incoming_call&)> run_;
};

}  // namespace lockstep::detail::rpc
