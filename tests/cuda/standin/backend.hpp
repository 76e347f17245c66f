// Ranks that are threads, each with a stand-in GPU, on the real CUDA device and NCCL transport.
// A test that has standin_backend_dep includes .cuh files in a .cpp, and launches its own kernels with
// lockstep::detail::launch(kernel, blocks, threads, stream, arguments...).
#pragma once

#include <functional>

#include "cuda/standin/control.hpp"
#include "cuda/standin/engine.hpp"
#include "support/in_group.hpp"
#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace test {

struct standin_backend {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::cuda::communicator&)>& body) {
    on_threads(job_size_for(ranks), [&](lockstep::job& job) { run_in(standin::connect(job), ranks, body); });
  }
};

}  // namespace test
