// Follows the calls that the host has left and the GPU has not, so that the deadline covers them.
#pragma once

#include <cstddef>
#include <mutex>
#include <optional>
#include <vector>

#include "lockstep/core/call_log.hpp"
#include "lockstep/cuda/runtime.hpp"
#include "lockstep/job/job.hpp"

namespace lockstep::detail {

class calls_in_flight {
 public:
  calls_in_flight(lockstep::job& job, int gpu) : state_(state_of(job)), rank_(job.rank()), gpu_(gpu), ring_(capacity) {
    for (entry& each : ring_) each.done = make_cuda_event();
    tick_ = state_.monitor.on_tick([this] { publish(); });
  }
  calls_in_flight(const calls_in_flight&) = delete;
  calls_in_flight& operator=(const calls_in_flight&) = delete;
  ~calls_in_flight() {
    tick_ = {};
    state_.calls.set_in_flight(std::nullopt);
  }

  /// Notes that the work of the call logged last is on `queue`. A captured call counts when it is replayed.
  void add(cudaStream_t queue) {
    if (is_capturing(queue)) return;
    const std::lock_guard lock(mutex_);
    if (next_ - oldest_ == capacity) retire();
    // If the host is further ahead than the ring is long, its last entry stands for the later calls too.
    if (next_ - oldest_ < capacity) ring_[next_++ % capacity].made = state_.calls.last();
    check_cuda(cudaEventRecord(ring_[(next_ - 1) % capacity].done.get(), queue), "record an event");
  }

  /// Tells the call log which call, if any, the GPU is at. A fault on the GPU fails the job.
  void publish() {
    try {
      const std::lock_guard lock(mutex_);
      retire();
      state_.calls.set_in_flight(oldest_ == next_ ? std::nullopt : std::optional(ring_[oldest_ % capacity].made));
    } catch (const error& fault) {
      state_.monitor.report(error(fault.kind(), rank_, fault.what()));
    }
  }

 private:
  static constexpr std::size_t capacity = 256;

  struct entry {
    cuda_owner<cudaEvent_t> done;
    logged_call made;
  };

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
  subscription tick_;
};

}  // namespace lockstep::detail
