// Ranks that are threads, each with a stand-in GPU, on the real CUDA device and NCCL transport.
// A test that has standin_dep includes .cuh files in a .cpp, and launches its own kernels with
// lockstep::detail::launch(kernel, blocks, threads, stream, arguments...).
#pragma once

#include <functional>

#include "cuda/standin/control.hpp"
#include "lockstep/cuda/cuda.cuh"
#include "support/ranks.hpp"

namespace test {

struct standin_backend {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::cuda::communicator&)>& body) {
    on_threads(ranks, [&](lockstep::job& job) {
      lockstep::cuda::communicator world = lockstep::cuda::connect(job);
      body(world);
    });
  }
};

}  // namespace test
