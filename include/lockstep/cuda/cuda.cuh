// Everything for training on GPUs, and steps as CUDA graphs. Compile with nvcc, and link the CUDA runtime and NCCL.
//
// A graph's replay runs no host code. So it is launched from here, where it is numbered, compared across ranks and put
// under the deadline like any other call.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "lockstep/cuda/connect.cuh"
#include "lockstep/detail/device/cuda/reductions.cuh"
#include "lockstep/lockstep.hpp"

// After the declarations. The engine is compiled for the GPU here, also with LOCKSTEP_SEPARATE_COMPILATION.
#include "lockstep/detail/api/graph.ipp"
#include "lockstep/detail/api/templates.ipp"

namespace lockstep::cuda {

/// Launches a graph of your own that captured collectives of `world`, in order on the stream. Every rank
/// must launch its counterpart, with the same `id`. Does not block. Destroy the graph before `world`.
inline void replay(const communicator& world, cudaGraphExec_t graph, std::uint64_t id = 0,
                   const detail::call_options<cudaStream_t>& call = {}) {
  detail::replay_calls(detail::comm_of(world), graph, id, call);
}

/// The same for a graph that captured one step of `replica`, since its last `rebind`. Returns that step's result.
template <class Transport>
step_result replay(data_parallel<Transport>& replica, cudaGraphExec_t graph, std::uint64_t id = 0,
                   const detail::call_options<cudaStream_t>& call = {}) {
  return detail::replay_step(*detail::access::state(replica), graph, id, call);
}

/// One training step, captured once and replayed for the cost of one launch. It borrows the replica.
/// Pointers, skips and host numbers are frozen: pass the weight as a device pointer if it changes.
class captured_step {
 public:
  /// Calls `step()` once, with `stream` capturing, so none of its work runs yet. It makes one step of `replica`
  /// on that stream, which cannot be the default one, and reads no result. Every rank must capture the same.
  /// Meanwhile, calls that name no stream use `stream`. If `step` throws, the step under way is forgotten.
  template <class Transport, class Step>
  captured_step(data_parallel<Transport>& replica, cudaStream_t stream, Step&& step)
      : replica_(detail::access::state(replica).get()),
        graph_(detail::capture_step(*detail::access::state(replica), stream, [&] { step(); })) {}

  /// Runs the step, by default on the stream of its capture. Every rank must call it. Does not block.
  /// Throws a usage error after a `rebind`.
  template <class Device = detail::cuda_device>
  step_result replay(detail::call_options<cudaStream_t> call = {}) const {
    return detail::replay_step<Device>(*replica_, graph_, call);
  }

 private:
  detail::trainer<detail::cuda_device>* replica_;
  detail::step_graph graph_;
};

}  // namespace lockstep::cuda
