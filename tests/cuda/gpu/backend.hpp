// Ranks on real GPUs. In a job of one process they are threads, a GPU each. In a job of several they are
// those processes, which may share one card. A run that fits neither is counted as left out.
#pragma once

#include <doctest/doctest.h>

#include <functional>
#include <optional>

#include "lockstep/cuda/cuda.cuh"
#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace test {

struct gpu_backend {
  static constexpr int max_ranks = 4;

  /// Set by main in a job of several processes. One connection serves all runs, since NCCL takes seconds to make one.
  static inline lockstep::cuda::communicator* processes = nullptr;
  static inline int runs_made = 0;
  static inline int runs_left_out = 0;

  static void run(int ranks, const std::function<void(lockstep::cuda::communicator&)>& body) {
    int gpus = 0;
    cudaGetDeviceCount(&gpus);
    if (processes != nullptr ? ranks != processes->size() : ranks > gpus) {
      ++runs_left_out;
      MESSAGE("left out, not passed: a run on ", ranks, " ranks");
      return;
    }
    ++runs_made;
    if (processes != nullptr) {
      processes->set_stream(nullptr);
      body(*processes);
      return processes->check();
    }
    on_threads(ranks, [&](lockstep::job& job) {
      lockstep::cuda::communicator world = lockstep::cuda::connect(job);
      body(world);
    });
  }
};

}  // namespace test
