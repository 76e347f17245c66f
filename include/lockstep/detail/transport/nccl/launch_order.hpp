// The calls of all groups on one GPU, from their launch until the GPU has done them.
//
// NCCL needs the communicators of a GPU to run in one order, so each call follows the last one of another group.
// Ranks that launch in different orders then wait for each other in a way that the coordinator can see and name.
#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "lockstep/detail/control/monitor.hpp"
#include "lockstep/detail/device/cuda/poll.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/detail/os/fork.hpp"

namespace lockstep::detail {

/// Thread-safe.
class launch_order {
 public:
  launch_order(monitor& job, global_rank rank, int gpu) : monitor_(job), rank_(rank), gpu_(gpu), ring_(capacity) {
    for (entry& each : ring_) each.done = make_cuda_event();
    publisher_ = start_service_thread("gpu", [this] { keep_publishing(); });
  }
  launch_order(const launch_order&) = delete;
  launch_order& operator=(const launch_order&) = delete;
  ~launch_order() {
    {
      const std::lock_guard lock(stop_mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    if (publisher_.joinable()) publisher_.join();
  }

  /// While it lives, a group's log is told where the GPU is, so that the deadline covers calls that the host has left.
  class member {
   public:
    member(std::shared_ptr<launch_order> order, call_log& log) : order_(std::move(order)), log_(log) {
      const std::lock_guard lock(order_->mutex_);
      order_->logs_.push_back(&log);
      log.set_in_flight(order_->gpu_, std::nullopt);
    }
    member(const member&) = delete;
    member& operator=(const member&) = delete;
    ~member() { order_->forget(log_); }

    /// `launch()` puts the work of the call logged last on `queue`. A captured call counts when it is replayed.
    template <class Launch>
    void run(cudaStream_t queue, const Launch& launch) {
      if (is_capturing(queue)) return launch();
      const end_of_launch guard{*order_, order_->take_place(log_)};
      order_->follow_other_groups(guard.place, queue);
      launch();
      // Not under the lock: recording blocks while the queue is full, and a stuck queue stays full.
      check_cuda(cudaEventRecord(order_->at(guard.place).done.get(), queue), "record an event");
    }

    void publish() { order_->publish(); }

   private:
    std::shared_ptr<launch_order> order_;
    call_log& log_;
  };

 private:
  static constexpr std::size_t capacity = 256;

  struct entry {
    cuda_owner<cudaEvent_t> done;
    logged_call made;
    const call_log* log = nullptr;
    bool launched = false;
  };

  struct end_of_launch {
    launch_order& order;
    std::size_t place;

    ~end_of_launch() {
      const std::lock_guard lock(order.mutex_);
      order.at(place).launched = true;
    }
  };

  entry& at(std::size_t place) noexcept { return ring_[place % capacity]; }

  /// Polls `done()` with the lock held, until it is true or the job fails.
  template <class Done>
  void wait_until(const Done& done) {
    poll_until([&] {
      monitor_.throw_if_failed();
      const std::lock_guard lock(mutex_);
      return done();
    });
  }

  std::size_t take_place(const call_log& log) {
    std::size_t place = 0;
    wait_until([&] {
      if (next_ - oldest_ == capacity) retire();
      if (next_ - oldest_ < capacity) {
        at(next_).made = log.last();
        at(next_++).log = &log;
      }
      // If the host is further ahead than the ring is long, the last entry stands for its group's later calls too.
      place = next_ - 1;
      if (at(place).log == &log) at(place).launched = false;
      return at(place).log == &log;
    });
    return place;
  }

  void follow_other_groups(std::size_t place, cudaStream_t queue) {
    cudaEvent_t before = nullptr;
    wait_until([&] {
      if (place == oldest_ || at(place - 1).log == at(place).log) return true;
      if (at(place - 1).launched) before = at(place - 1).done.get();
      return before != nullptr;
    });
    if (before != nullptr) check_cuda(cudaStreamWaitEvent(queue, before, 0), "order the calls of two groups");
  }

  void forget(call_log& log) noexcept {
    const std::lock_guard lock(mutex_);
    logs_.erase(std::find(logs_.begin(), logs_.end(), &log));
    for (entry& each : ring_) each.log = each.log == &log ? nullptr : each.log;
    log.set_in_flight(gpu_, std::nullopt);
  }

  /// Tells each log which of its calls, if any, the GPU has yet to do. A fault on the GPU fails the job.
  void publish() {
    try {
      const std::lock_guard lock(mutex_);
      retire();
      for (call_log* const log : logs_) {
        std::size_t place = oldest_;
        while (place != next_ && at(place).log != log) ++place;
        log->set_in_flight(gpu_, place == next_ ? std::nullopt : std::optional(at(place).made), place != oldest_);
      }
    } catch (const error& fault) {
      monitor_.report(error(fault.kind(), rank_, fault.what()));
    } catch (const std::exception& fault) {
      monitor_.report(error(error_kind::system, rank_, fault.what()));
    }
  }

  /// Not on the monitor's thread: a query can block in the driver, and the monitor must stay free to abort.
  void keep_publishing() {
    std::unique_lock lock(stop_mutex_);
    while (!stop_.wait_for(lock, std::chrono::milliseconds(50), [this] { return stopping_; })) {
      if (monitor_.failed()) return;
      lock.unlock();
      publish();
      lock.lock();
    }
  }

  void retire() {
    if (oldest_ == next_) return;
    make_current(gpu_);
    const relaxed_capture_mode relaxed;
    while (oldest_ != next_ && at(oldest_).launched && is_complete(cudaEventQuery(at(oldest_).done.get()))) ++oldest_;
  }

  monitor& monitor_;
  global_rank rank_;
  int gpu_;
  std::mutex mutex_;
  std::vector<entry> ring_;
  std::vector<call_log*> logs_;
  std::size_t oldest_ = 0;
  std::size_t next_ = 0;
  std::mutex stop_mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread publisher_;
  fork_hook on_fork_{[this] { renew(mutex_, stop_mutex_, stop_, publisher_); }};
};

}  // namespace lockstep::detail
