// The threads that run a rank's handlers, in the order in which their calls came. A handler runs only while it has a
// turn. It gives that up while it waits for another rank, so that a call which comes back to this one can be served.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <csignal>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "lockstep/detail/os/thread_census.hpp"
#include "lockstep/detail/remote/endpoint.hpp"
#include "lockstep/detail/remote/mailbox.hpp"

namespace lockstep::detail::rpc {

/// Thread-safe.
class handler_pool {
 public:
  /// What a thread of a pool knows of itself.
  struct worker {
    handler_pool& pool;
    mailbox::poller poller;
    // Of the call that it handles.
    int depth = 0;
    const char* function = "";
  };

  /// Null on any other thread.
  static worker*& this_worker() noexcept {
    thread_local worker* own = nullptr;
    return own;
  }

  /// On a handler's thread, another may run while this lives.
  class yielded_turn {
   public:
    yielded_turn() noexcept : own_(this_worker()) {
      if (own_ != nullptr) own_->pool.give_turn(*own_);
    }
    yielded_turn(const yielded_turn&) = delete;
    yielded_turn& operator=(const yielded_turn&) = delete;
    ~yielded_turn() {
      if (own_ != nullptr) own_->pool.retake_turn(*own_);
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

  /// After an answer. A caller that is not reading its answers gets no more for now.
  void hold_back_if_stalled(int caller) {
    if (mailbox_.parked_bytes(caller) < most_parked_bytes) return;
    const std::lock_guard lock(mutex_);
    held_back_.insert(caller);
  }

  /// Handlers that have begun, and have no turn.
  int waiting() const noexcept { return waiting_.load(std::memory_order_relaxed); }

  /// The handler that took a turn last, in words.
  LOCKSTEP_DETAIL_COLD std::string last_handler() const {
    const std::lock_guard lock(mutex_);
    return *last_function_ != 0 ? concat("the handler of '", last_function_, "'") : "an object's destructor";
  }

  /// Whether no handler runs, or waits to.
  bool is_idle() const {
    const std::lock_guard lock(mutex_);
    return queue_.empty() && free_turns_ == all_turns_ && waiting_ == 0;
  }

  /// Throws if a handler has lacked a thread, which is found where nothing may fail the job.
  LOCKSTEP_DETAIL_COLD void tick() {
    std::unique_lock lock(mutex_);
    for (auto caller = held_back_.begin(); caller != held_back_.end();)
      caller = mailbox_.parked_bytes(*caller) < most_parked_bytes ? held_back_.erase(caller) : std::next(caller);
    find_worker();
    if (!thread_failure_.empty()) {
      throw error(error_kind::system,
                  concat("cannot start a thread for a remote call's handler: ", thread_failure_,
                         "; each handler that waits in a call keeps one, and `ulimit -u` limits them"));
    }
    std::list<std::thread> ended = std::exchange(retired_, {});
    lock.unlock();
    for (std::thread& each : ended) each.join();
  }

  /// Not 0 while a handler wants its turn back from one that only another thread can wake, and equal while that lasts.
  LOCKSTEP_DETAIL_COLD std::uint64_t blocked_turn() const {
    std::unique_lock lock(mutex_);
    if (resuming_ == 0 || free_turns_ > 0) return 0;
    const auto [thread, turn] = std::pair(last_taker_, turns_taken_);
    lock.unlock();
    return blocking_call::of(concat("/proc/self/task/", thread)).waits_on_futex_for_ever() ? turn : 0;
  }

  /// Starts no more handlers. It does not block.
  void stop() noexcept {
    const std::lock_guard lock(mutex_);
    is_stopped_ = true;
    has_work_.store(true);
    work_came_.notify_all();
  }

  /// After the job has failed. The next handler that wants its turn back goes on without one.
  void break_deadlock() noexcept {
    const std::lock_guard lock(mutex_);
    ++free_turns_;
    turn_came_.notify_one();
  }

  /// After `stop`: whether every thread has left its last handler.
  bool has_ended() const {
    const std::lock_guard lock(mutex_);
    return working_ == 0;
  }

  /// After `stop` and the last `tick`: waits for the handlers that have begun, and drops the rest.
  void join() noexcept {
    std::deque<std::unique_ptr<incoming_call>> dropped;
    std::unique_lock lock(mutex_);
    dropped.swap(queue_);
    std::list<std::thread> all = std::exchange(threads_, {});
    all.splice(all.end(), retired_);
    lock.unlock();
    for (std::thread& each : all) each.join();
  }

 private:
  /// After a call, the next is often close behind.
  static constexpr double polling_seconds = 200e-6;
  static constexpr std::size_t most_parked_bytes = std::size_t{64} << 20U;
  /// Each has a thread. Beyond this only nested calls start, since those that wait may need them.
  static constexpr int most_waiting = 256;
  static constexpr int spare_threads = 16;

  // These three need the mutex.
  auto next_call() noexcept {
    if (free_turns_ <= resuming_ || is_stopped_) return queue_.end();
    return std::find_if(queue_.begin(), queue_.end(), [this](const std::unique_ptr<incoming_call>& each) {
      return (each->depth != 0 || waiting_ < most_waiting) && held_back_.count(each->from.caller) == 0;
    });
  }

  void find_worker() noexcept {
    if (next_call() == queue_.end()) return;
    has_work_.store(true, std::memory_order_release);
    if (is_one_polling_ || starting_ != 0) return;
    if (sleeping_ != 0) return work_came_.notify_one();
    try {
      std::list<std::thread> added(1);
      added.front() = std::thread([this, place = added.begin()] { work(place); });
      threads_.splice(threads_.end(), added);
      ++starting_;
      ++working_;
    } catch (const std::exception& failure) {
      thread_failure_ = failure.what();
    }
  }

  void take_turn(const worker& own) noexcept {
    last_function_ = own.function;
    --free_turns_;
    ++turns_taken_;
    last_taker_ = this_thread_id();
    find_worker();
  }

  void give_turn(worker& own) noexcept {
    own.poller.end();
    const std::lock_guard lock(mutex_);
    ++free_turns_;
    ++waiting_;
    if (resuming_ != 0) turn_came_.notify_one();
    find_worker();
  }

  /// Handlers that may overlap have locks of their own, and this one may hold what the running ones wait for.
  void retake_turn(const worker& own) noexcept {
    std::unique_lock lock(mutex_);
    ++resuming_;
    turn_came_.wait(lock, [this] { return free_turns_ > 0 || all_turns_ > 1; });
    --resuming_;
    --waiting_;
    take_turn(own);
  }

  /// Its name has no "lockstep:", since a handler may make a collective, and so counts in the search for a deadlock.
  void work(std::list<std::thread>::iterator place) noexcept {
    ::pthread_setname_np(::pthread_self(), "remote handler");
    ::pthread_sigmask(SIG_SETMASK, &signal_mask_, nullptr);
    worker own{*this, mailbox::poller(mailbox_)};
    this_worker() = &own;
    std::unique_lock lock(mutex_);
    --starting_;
    for (bool should_poll = false; !is_stopped_;) {
      if (const auto next = next_call(); next != queue_.end()) {
        std::unique_ptr<incoming_call> call = std::move(*next);
        queue_.erase(next);
        run(own, std::move(call), lock);
        should_poll = true;
      } else if (std::exchange(should_poll, false)) {
        poll_for_work(own, lock);
      } else if (sleeping_ - all_turns_ >= spare_threads) {
        retired_.splice(retired_.end(), threads_, place);
        break;
      } else {
        ++sleeping_;
        work_came_.wait(lock);
        --sleeping_;
      }
    }
    --working_;
    lock.unlock();
    this_worker() = nullptr;
  }

  void run(worker& own, std::unique_ptr<incoming_call> call, std::unique_lock<std::mutex>& lock) noexcept {
    own.depth = call->depth;
    own.function = call->name;
    take_turn(own);
    lock.unlock();
    own.poller.end();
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
    if (polls) own.poller.until([this] { return has_work_.load(std::memory_order_acquire); }, polling_seconds);
    own.poller.end();
    lock.lock();
    if (polls) is_one_polling_ = false;
  }

  mailbox& mailbox_;
  sigset_t signal_mask_{};

  mutable std::mutex mutex_;
  std::condition_variable work_came_;
  std::condition_variable turn_came_;
  std::deque<std::unique_ptr<incoming_call>> queue_;
  std::set<int> held_back_;
  int free_turns_;
  const int all_turns_;
  std::uint64_t turns_taken_ = 0;
  int last_taker_ = 0;
  const char* last_function_ = "";
  std::atomic<int> waiting_{0};
  int resuming_ = 0;  ///< Those of them that want a turn back. They come before any call in the queue.
  int working_ = 0;
  int sleeping_ = 0;
  int starting_ = 0;
  bool is_one_polling_ = false;
  bool is_stopped_ = false;
  std::atomic<bool> has_work_{false};
  std::string thread_failure_;
  std::list<std::thread> threads_;
  std::list<std::thread> retired_;
  const std::function<void(incoming_call&)> run_;
};

}  // namespace lockstep::detail::rpc
