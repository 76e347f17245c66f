// Steps as CUDA graphs. A replay runs no host code, so it is launched from here, where it is numbered,
// compared across ranks and put under the deadline like any other call.
#pragma once

#include <cstdint>
#include <memory>

#include "lockstep/cuda/connect.cuh"
#include "lockstep/data_parallel.hpp"
#include "lockstep/detail/device/cuda/reductions.cuh"

namespace lockstep::cuda {

/// Launches a graph of your own that captured collectives of `world`, in order on the stream. Every rank
/// must launch its counterpart, with the same `id`. Does not block. Destroy the graph before `world`.
inline void replay(const communicator& world, cudaGraphExec_t graph, std::uint64_t id = 0,
                   const detail::call_options<cudaStream_t>& call = {}) {
  auto& link = detail::channel_of(world);
  cudaStream_t stream = call.stream.value_or(world.stream());
  if (link.device().capturing(stream))
    link.refuse("a replay cannot itself be captured; capture the step's calls instead");
  const auto launch = [&] { detail::check_cuda(cudaGraphLaunch(graph, link.device().queue()), "launch a graph"); };
  const auto launch_watched = [&](const detail::call& /*made*/) {
    launch();
    link.transport().watch_last_call();
  };
  link.device().enqueue(stream, [&] {
    const detail::call_context context{detail::purpose::user, call.site, id};
    if (!link.make(context, detail::operation::replay, {}, launch_watched)) launch();
  });
}

/// The same for a graph that captured one step of `replica`, since its last `rebind`. Returns that step's result.
template <class Transport>
step_result replay(data_parallel<Transport>& replica, cudaGraphExec_t graph, std::uint64_t id = 0,
                   const detail::call_options<cudaStream_t>& call = {}) {
  const communicator& world = detail::state_of(replica).world;
  detail::state_of(replica).bound->reducer().require_idle("replay");
  replay(world, graph, id, call);
  return detail::step_replayed(replica, call.stream.value_or(world.stream()), call.site);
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
      : replica_(&replica), stream_(stream), binding_(detail::state_of(replica).bindings) {
    auto& link = detail::channel_of(detail::state_of(replica).world);
    if (stream == nullptr)
      link.refuse("CUDA cannot capture the default stream; create a stream, and run the step on it");
    const std::uint64_t earlier_step = detail::state_of(replica).latest_step;
    const auto graph = capture(replica, step);
    if (detail::state_of(replica).latest_step == earlier_step) {
      link.refuse("captured_step saw no step; call `synchronize`, or `begin` and `finish`, inside it");
    }
    cudaGraphExec_t executable = nullptr;
    detail::check_cuda(cudaGraphInstantiateWithFlags(&executable, graph.get(), cudaGraphInstantiateFlagUseNodePriority),
                       "instantiate a graph");
    graph_.reset(executable);
    id_ = detail::state_of(link.job()).calls.last().running_hash;
    has_norm_ = detail::state_of(replica).has_norm;
  }

  /// Runs the step, by default on the stream of its capture. Every rank must call it. Does not block.
  template <class Replica = data_parallel<transport>>
  step_result replay(detail::call_options<cudaStream_t> call = {}) const {
    Replica& replica = *replica_;
    auto& state = detail::state_of(replica);
    if (state.bindings != binding_) {
      detail::channel_of(state.world).refuse("this step was captured before `rebind`; capture it again");
    }
    call.stream = call.stream.value_or(stream_);
    const step_result result = cuda::replay(replica, graph_.get(), id_, call);
    state.has_norm = has_norm_;
    return result;
  }

 private:
  /// The library's stream is part of the capture from first to last, so that nothing runs on it meanwhile.
  template <class Transport, class Step>
  detail::cuda_owner<cudaGraph_t> capture(data_parallel<Transport>& replica, Step& step) {
    auto& link = detail::channel_of(detail::state_of(replica).world);
    detail::cuda_device& device = link.device();
    memory_ = device.keep_memory();
    detail::make_current(device.gpu());
    // Thread-local mode, because ranks may be threads, and must not spoil each other's captures.
    detail::check_cuda(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeThreadLocal), "begin a capture");
    cudaGraph_t graph = nullptr;
    cudaStream_t usual_stream = link.stream();
    link.set_stream(stream_);
    try {
      device.enqueue(stream_, [] {});
      step();
      device.join(stream_);
    } catch (...) {
      if (cudaStreamEndCapture(stream_, &graph) == cudaSuccess) cudaGraphDestroy(graph);
      cudaGetLastError();
      link.set_stream(usual_stream);
      detail::state_of(replica).bound->reducer().abandon();
      throw;
    }
    link.set_stream(usual_stream);
    detail::check_cuda(cudaStreamEndCapture(stream_, &graph),
                       "capture the step, which may neither wait for the GPU nor allocate");
    return detail::cuda_owner<cudaGraph_t>(graph);
  }

  data_parallel<transport>* replica_;
  cudaStream_t stream_;
  std::uint64_t binding_;
  std::uint64_t id_ = 0;
  bool has_norm_ = false;
  std::shared_ptr<void> memory_;
  detail::cuda_owner<cudaGraphExec_t> graph_;
};

}  // namespace lockstep::cuda
