// Follows the calls that the host has left and the GPU has not, so that the deadline covers them.
#pragma once

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "lockstep/detail/control/call_log.hpp"
#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/job.hpp"

namespace lockstep::detail {

class calls_in_flight {
 public:
  calls_in_flight(lockstep::job& job, int gpu) : state_(state_of(job)), rank_(job.rank()), gpu_(gpu), ring_(capacity) {
    for (entry& each : ring_) each.done = make_cuda_event();
    publisher_ = std::thread([this] { keep_publishing(); });
  }
  calls_in_flight(const calls_in_flight&) = delete;
  calls_in_flight& operator=(const calls_in_flight&) = delete;
  ~calls_in_flight() {
    {
      const std::lock_guard lock(stop_mutex_);
      stopping_ = true;
    }
    stop_.notify_one();
    publisher_.join();
    state_.calls.set_in_flight(std::nullopt);
  }

  /// Notes that the work of the call logged last is on `queue`. A captured call counts when it is replayed.
  /// Only the device's tasks call it, so never two at once.
  void add(cudaStream_t queue) {
    if (is_capturing(queue)) return;
    std::unique_lock lock(mutex_);
    if (next_ - oldest_ == capacity) retire();
    // If the host is further ahead than the ring is long, its last entry stands for the later calls too.
    const std::size_t place = next_ - oldest_ < capacity ? next_ : next_ - 1;
    lock.unlock();  // Recording blocks while the queue is full, and a stuck queue stays full.
    check_cuda(cudaEventRecord(ring_[place % capacity].done.get(), queue), "record an event");
    lock.lock();
    if (oldest_ > place) oldest_ = next_ = place;  // That last entry was retired meanwhile.
    if (place == next_) ring_[next_++ % capacity].made = state_.calls.last();
  }

  /// Tells the call log which call, if any, the GPU is at. A fault on the GPU fails the job.
  void publish() {
    try {
      const std::lock_guard lock(mutex_);
      retire();
      state_.calls.set_in_flight(oldest_ == next_ ? std::nullopt : std::optional(ring_[oldest_ % capacity].made));
    } catch (const error& fault) {
      state_.monitor.report(error(fault.kind(), rank_, fault.what()));
    } catch (const std::exception& fault) {
      state_.monitor.report(error(error_kind::system, rank_, fault.what()));
    }
  }

 private:
  static constexpr std::size_t capacity = 256;

  struct entry {
    cuda_owner<cudaEvent_t> done;
    logged_call made;
  };

  /// Not on the monitor's thread: a query can block in the driver, and the monitor must stay free to abort.
  void keep_publishing() {
    std::unique_lock lock(stop_mutex_);
    while (!stop_.wait_for(lock, std::chrono::milliseconds(50), [this] { return stopping_; })) {
      if (state_.monitor.failed()) return;
      lock.unlock();
      publish();
      lock.lock();
    }
  }

  void retire() {
    if (oldest_ == next_) return;
    make_current(gpu_);
    const relaxed_capture_mode relaxed;
    while (oldest_ != next_ && is_complete(cudaEventQuery(ring_[oldest_ % capacity].done.get()))) ++oldest_;
  }

  job_state& state_;
  global_rank rank_;
  int gpu_;
  std::mutex mutex_;
  std::vector<entry> ring_;
  std::size_t oldest_ = 0;
  std::size_t next_ = 0;
  std::mutex stop_mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::thread publisher_;
};

}  // namespace lockstep::detail
