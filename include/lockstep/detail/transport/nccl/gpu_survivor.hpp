// Under --min-ranks: what a failed job leaves on a rank's GPU, and how the next job clears it away.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <cstdio>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "lockstep/detail/device/cuda/runtime.hpp"
#include "lockstep/detail/group/group.hpp"

namespace lockstep::detail {

/// Thread-safe. It outlives the rank's jobs.
class gpu_survivor {
 public:
  /// Null in a job that cannot go on without a rank.
  static std::shared_ptr<gpu_survivor> of(const group& ranks) {
    survivor* const survival = ranks.job().survival();
    return survival == nullptr ? nullptr : survival->kept<gpu_survivor>("GPU");
  }

  /// Owns memory until the next job. Its owner would leak it, if the failed job's queue took long to run out.
  void keep(std::shared_ptr<void> memory) {
    const std::lock_guard lock(mutex_);
    memory_.push_back(std::move(memory));
  }

  /// As a job connects. The first call waits for all that the last job has queued, which could otherwise write over
  /// restored state. If that never ends, the others' deadline puts this rank out.
  LOCKSTEP_DETAIL_COLD void clear_last_job(const group& ranks) {
    const std::lock_guard lock(mutex_);
    if (gpu_ < 0 || job_ == number_of_job(ranks)) return;
    cudaError_t status = cudaSetDevice(gpu_);
    if (status == cudaSuccess) status = cudaDeviceSynchronize();
    if (status == cudaErrorStreamCaptureUnsupported)
      throw_cuda_error(status, "wait for the failed job's work; end a capture that an exception has cut short");
    if (status != cudaSuccess) give_up(ranks, status);
    memory_.clear();
    cudaGetLastError();  // The program would take an error of the failed job for a new one.
  }

  LOCKSTEP_DETAIL_COLD void note_choice(const group& ranks, int gpu) {
    const std::lock_guard lock(mutex_);
    const bool is_first_in_job = std::exchange(job_, number_of_job(ranks)) != number_of_job(ranks);
    if (is_first_in_job && gpu_ >= 0 && gpu != gpu_) {
      ranks.monitor().warn(concat("warning: rank ", ranks.job_rank().value(), ": options.device moves it from GPU ",
                                  gpu_, " to GPU ", gpu,
                                  ", which may be a lost rank's; leave that unset, and each process keeps its own"));
    }
    if (is_first_in_job) gpu_ = gpu;
  }

 private:
  static std::uint64_t number_of_job(const group& ranks) noexcept {
    return ranks.job().survival()->place().facts.number;
  }

  /// CUDA keeps such an error for the life of the process. An exception would fail the job for good, while an exit is
  /// one more loss.
  [[noreturn]] void give_up(const group& ranks, cudaError_t status) const {
    ranks.monitor().warn(concat("rank ", ranks.job_rank().value(), ": the failed job has left GPU ", gpu_, " with ",
                                cudaGetErrorName(status), ", which only a new process is rid of, so this one exits"));
    std::fflush(stdout);
    ::_exit(1);
  }

  std::mutex mutex_;
  std::uint64_t job_ = 0;
  int gpu_ = -1;
  std::vector<std::shared_ptr<void>> memory_;
};

}  // namespace lockstep::detail
