// Ranks that are threads, each with a stand-in GPU, on the real CUDA device and NCCL transport.
// A test that has standin_backend_dep includes .cuh files in a .cpp, and launches its own kernels with
// lockstep::detail::launch(kernel, blocks, threads, stream, arguments...).
#pragma once

#include <functional>
#include <utility>

#include "cuda/standin/control.hpp"
#include "cuda/standin/engine.hpp"
#include "support/in_group.hpp"
#include "support/internals.hpp"
#include "support/ranks.hpp"

namespace test {

/// Gives a communicator that treats the ranks as processes, whose calls do not wait on the host for their peers. So
/// ranks can drift apart, and leave a collective stuck on the GPU. Groups that are split off it know them for threads.
inline lockstep::cuda::communicator connect_as_process(lockstep::job& job,
                                                       const lockstep::cuda::options& settings = {}) {
  using lockstep::detail::membership;
  auto& own = const_cast<membership&>(lockstep::detail::access::state(job)->membership());
  membership posed(own.launch(), false);
  posed.assign({0, own.host(), own.local_rank(), own.local_size(), own.hosts(), own.host_cores(), own.cores()});
  std::swap(own, posed);
  lockstep::cuda::communicator world = standin::connect(job, settings);
  std::swap(own, posed);
  standin::connect_ahead();
  return world;
}

struct standin_backend {
  static constexpr int max_ranks = 4;

  static void run(int ranks, const std::function<void(lockstep::cuda::communicator&)>& body) {
    on_threads(job_size_for(ranks), [&](lockstep::job& job) { run_in(connect_as_process(job), ranks, body); });
  }
};

}  // namespace test
